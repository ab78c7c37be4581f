"""Valkey, TLS, a socket and Sentinel, written as Celery's users write them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import redis
from celery import Celery

from onceproof import Onceproof, SetupError, Unavailable
from onceproof.config.local.ports import free_port
from onceproof.tasks.cli.cluster import Servers
from onceproof.tasks.messages import failover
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

    with pytest.raises(Unavailable, match="certificate"):
        leases(f"{bare}/1").acquire("e", "token")
    assert leases(f"{bare}/1?ssl_ca_certs={certificate}").acquire("f", "token")
    assert leases(f"{bare}/1", broker_url=url).acquire("g", "token")
    other_name = bare.replace("127.0.0.1", "localhost")
    with pytest.raises(Unavailable, match="mismatch"):
        leases(f"{other_name}/1?ssl_ca_certs={certificate}").acquire("h", "token")


@needs("redis-server")
def test_the_relay_and_the_leases_go_down_a_failover_list(sandbox):
    (first, first_port), (second, second_port), (_, third_port) = (
        redis_like(sandbox) for _ in range(3)
    )
    first.kill()
    ports = first_port, second_port, third_port
    orders = start(sandbox, ";".join(f"redis://127.0.0.1:{port}/0" for port in ports))
    with redis.Redis("127.0.0.1", second_port) as client:
        check_promises(sandbox, orders, client)
        eventually(lambda: not client.exists("unacked"), "the worker to be idle")
    second.kill()
    key = orders.once.enqueue(orders.charge.s("later")).key
    assert orders.once.operations.wait(key, timeout=60).state == "succeeded"
    with redis.Redis("127.0.0.1", third_port) as client:
        check_promises(sandbox, orders, client)
    assert Servers(orders.once._runtime).broker().level == "ok"


@needs("redis-server")
def test_a_relay_stays_with_its_workers_broker_when_an_earlier_one_answers(sandbox):
    urls = [f"redis://127.0.0.1:{redis_like(sandbox)[1]}/0", sandbox.redis_url]
    sandbox.env["CELERY_BROKER_URL"] = ";".join(urls)
    orders = sandbox.load(APP)
    broker, relay = orders.once._runtime.new_relay("worker")
    consumer = mock.Mock(app=orders.app, connection=None)
    failover.follow(consumer)
    with closing(broker):
        for order, url in enumerate([*urls, urls[0]]):
            consumer.connection = orders.app.connection_for_read(url)
            orders.once.enqueue(orders.charge.s(order).set(queue=f"queue{order}"))
            relay.run_once()
            with redis.Redis.from_url(url) as client:
                assert client.llen(f"queue{order}") == 1


@needs("redis-server")
def test_a_lease_store_in_cluster_mode_is_refused_by_name(sandbox):
    _, port = redis_like(sandbox, "cluster-enabled yes", f"cluster-port {free_port()}")
    for database in (0, 1):
        with pytest.raises(Unavailable, match="is in cluster mode"):
            leases(f"redis://127.0.0.1:{port}/{database}").acquire("key", "token")
    with redis.Redis("127.0.0.1", port) as node:
        node.execute_command("CLUSTER ADDSLOTS", *range(16384))
    sandbox.env["ONCEPROOF_LEASE_URL"] = f"redis://127.0.0.1:{port}/0"
    worker = sandbox.worker(APP, wait=False)
    assert worker.wait_exit() != 0
    assert "is in cluster mode" in worker.output()
    assert "is in cluster mode" in Servers(sandbox.load(APP).once._runtime).leases().message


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
