"""Valkey, TLS, a socket and Sentinel, written as Celery's users write them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from celery import Celery

from onceproof import Onceproof, SetupError, Unavailable
from support.infrastructure import folder_for_servers, redis_like
from support.programs import needs, program
from support.promises import APP, check_lost_message_is_sent_again, check_promises
from support.waiting import eventually


def start(sandbox, broker, **conf):
    sandbox.env.update(CELERY_BROKER_URL=broker, ORDERS_CONF=json.dumps(conf))
    orders = sandbox.load(APP)
    sandbox.worker(APP, pool="threads", concurrency=2)
    return orders


def leases(url, **conf):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(conf)
    once = Onceproof(app, database_url="postgresql://unused", lease_url=url, namespace="shop")
    return once._runtime.leases


@needs("valkey-server")
def test_the_promises_hold_on_valkey(sandbox):
    _, port = redis_like(sandbox, name="valkey-server")
    url = sandbox.env["CELERY_RESULT_BACKEND"] = f"redis://127.0.0.1:{port}/0"
    orders = start(sandbox, url, broker_transport_options={"global_keyprefix": "shop:"})
    with redis.Redis.from_url(url) as valkey:
        assert valkey.info()["server_name"] == "valkey"
        check_promises(sandbox, orders, valkey)
        assert not [k for k in valkey.scan_iter("*onceproof*") if not k.startswith(b"shop:")]
        check_lost_message_is_sent_again(sandbox, orders, valkey.flushall)


@needs("openssl", "redis-server")
def test_the_promises_hold_over_tls_and_a_certificate_is_checked(sandbox):
    key, certificate = sandbox.folder / "key.pem", sandbox.folder / "certificate.pem"
    subprocess.run(
        [
            *(program("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=test", "-newkey", "ec"),
            *("-pkeyopt", "ec_paramgen_curve:prime256v1", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", key, "-out", certificate),
        ],
        check=True,
        capture_output=True,
    )
    tls = f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"
    _, port = redis_like(sandbox, *tls, "requirepass hunter2", port_setting="tls-port")
    bare = f"rediss://:hunter2@127.0.0.1:{port}"
    url = f"{bare}/0?ssl_cert_reqs=required&ssl_ca_certs={certificate}"
    with redis.Redis.from_url(url) as client:
        check_promises(sandbox, start(sandbox, url), client)

    trusting = {"ssl_cert_reqs": "required", "ssl_ca_certs": str(certificate)}
    assert leases(f"{bare}/1?ssl_cert_reqs=CERT_NONE").acquire("a", "token")
    plain = bare.replace("rediss", "redis")
    assert leases(f"{plain}/1", broker_url=f"{plain}/0", broker_use_ssl=trusting).acquire("b", "t")
    backend = {"result_backend": f"{plain}/0", "redis_backend_use_ssl": trusting}
    assert leases(f"{plain}/1", **backend).acquire("c", "token")
    with pytest.raises(Unavailable, match="certificate") as refusal:
        leases(f"{bare}/1?ssl_cert_reqs=required").acquire("d", "token")
    assert "hunter2" not in str(refusal.value)


@needs("redis-server")
def test_leases_can_be_kept_behind_a_socket(sandbox):
    with folder_for_servers() as folder:
        path = folder / "redis.sock"
        _, port = redis_like(sandbox, f"unixsocket {path}")
        eventually(path.exists, "the socket")
        urls = (
            f"redis+socket://{path}?virtual_host=2",
            f"socket://{path}?virtual_host=2",
            f"unix://{path}?db=2",
        )
        assert [leases(url).acquire("key", url) for url in urls] == [True, False, False]
        with redis.Redis("127.0.0.1", port, db=2) as client:
            assert client.dbsize() == 1


@needs("redis-server")
def test_the_promises_hold_on_sentinel_before_and_after_a_failover(sandbox):
    secret = "requirepass hunter2", "masterauth hunter2", "repl-diskless-sync-delay 0"
    old, old_port = redis_like(sandbox, *secret)
    _, new_port = redis_like(sandbox, *secret, f"replicaof 127.0.0.1 {old_port}")
    new = redis.Redis("127.0.0.1", new_port, password="hunter2")
    eventually(lambda: new.info()["master_link_status"] == "up", "the replica")
    watch = (
        f"sentinel monitor shop 127.0.0.1 {old_port} 1",
        "sentinel auth-pass shop hunter2",
        "sentinel down-after-milliseconds shop 2000",
    )
    dead, dead_port = redis_like(sandbox, sentinel=True)
    dead.kill()
    _, port = redis_like(sandbox, *watch, sentinel=True)
    url = ";".join(f"sentinel://:hunter2@127.0.0.1:{one}/0" for one in (dead_port, port))
    named = {"master_name": "shop"}

    assert leases(f"{url}?master_name=shop").acquire("key", "first")
    backend = {"result_backend": url, "result_backend_transport_options": named}
    assert not leases(url, **backend).acquire("key", "second")
    with pytest.raises(SetupError, match="master_name"):
        leases(url).acquire("key", "third")

    orders = start(sandbox, url, broker_transport_options=named)
    with new, redis.Redis("127.0.0.1", old_port, password="hunter2") as master:
        check_promises(sandbox, orders, master)
        # Not in the worker: Kombu 5.7 ends one that loses its master with a message in hand.
        eventually(lambda: not master.exists("unacked"), "the worker to be idle")
        with ThreadPoolExecutor() as thread, orders.ledger.hold("charging:during") as gate:
            running = thread.submit(orders.charge, "during")
            gate.wait_for_arrival()
            old.kill()
            eventually(lambda: new.info()["role"] == "master", "the failover")
            new.flushall()
            eventually(lambda: new.keys("*lease:charge:during"), "the lease on the new master")
        assert running.result() == 100
        check_promises(sandbox, orders, new)
    assert orders.ledger.count("charge:during") == 1
