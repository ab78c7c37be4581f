import json

import psycopg
import pytest
from celery import Celery

from onceproof import Onceproof
from onceproof.config.local.ports import free_port
from onceproof.config.settings import NAMES
from onceproof.jobs.admin import doctor
from onceproof.models import events
from onceproof.models.admin.diagnostics import ServerFacts
from support.commands import Commands
from support.waiting import PATIENCE, eventually

HEALTHY = ServerFacts("17", False, False, "on", "on", "on", "", "on", 0, [])


def problems(module, timeout="0.1"):
    report = Commands(module).json("doctor", "--timeout", timeout, status=1)
    found = [each for each in report["checks"] if each["level"] == "problem"]
    assert all(each["fix"] for each in found)
    said = {}
    for each in found:
        said[each["check"]] = f"{said.get(each['check'], '')} {each['message']} {each['fix']}"
    return said


@pytest.fixture(scope="module")
def shop(module_sandbox):
    shop = module_sandbox.load("apps.shop")
    module_sandbox.worker("apps.shop", pool="prefork")
    return shop


def test_healthy_cluster_passes_until_work_waits_that_no_worker_can_do(shop, module_sandbox):
    run = Commands(shop)
    eventually(lambda: run.json("status")["relay"]["live"], "a relay")
    # The servers of tests do not flush to disk.
    assert "All is well" in run("doctor --ignore durability --timeout 3").stdout

    shop.once.todos.add("Export", pipeline="unheard-of")
    shop.once.enqueue(shop.app.signature("shop.next_release"), key="early")
    shop.once.enqueue(shop.charge.s("astray").set(queue="nowhere"))
    sent = "SELECT 1 FROM {schema}.outbox WHERE queue = 'nowhere' AND state = 'sent'"
    eventually(lambda: module_sandbox.sql(sent), "the relay")
    found = problems(shop, timeout="3")
    assert "'unheard-of'" in found["pipelines"]
    assert "'shop.next_release'" in found["tasks"]
    assert "-Q nowhere" in found["queues"]


def test_celery_inspect_shows_leases_and_loops_and_no_password(shop, module_sandbox):
    with shop.ledger.hold("before charge:7") as gate:
        caller = shop.charge.delay(7)
        pid = gate.wait_for_arrival()
        [node] = [child.hostname for child in module_sandbox.children]
        options = ["--json", "--timeout", str(PATIENCE), "--destination", node]
        done = module_sandbox.run("celery", "-A", "apps.shop", "inspect", "onceproof", *options)
    report = json.loads(done.stdout)[node]
    [lease] = report["leases"]
    assert (lease["key"], lease["task_id"], lease["pid"]) == ("charge:7", caller.id, pid)
    assert report["loops"]["relay"]["passes"] > 0
    assert report["loops"]["sweeper"]["error"] is None

    conf = shop.app.control.inspect([node], timeout=PATIENCE).conf()
    for server in (module_sandbox.postgres_server, module_sandbox.redis_server):
        assert server.password not in f"{done.stdout} {conf}"


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("_url")])
def test_celery_hides_every_url_among_our_settings(name):
    scheme = "redis" if name == "lease_url" else "postgresql"
    app = Celery("private", set_as_current=False)
    app.conf[f"onceproof_{name}"] = f"{scheme}://app:hunter22@127.0.0.1/0"
    Onceproof(app)
    shown = app.conf.table()  # what `inspect conf` answers
    assert "hunter22" not in shown[f"onceproof_{name}"]


def test_each_neglect_is_found_with_its_fix(open_sandbox):
    with open_sandbox(private_redis=True, env={"CELERY_RESULT_BACKEND": ""}) as sandbox:
        shop = sandbox.load("apps.shop")
        sandbox.redis.config_set("maxmemory-policy", "allkeys-lru")
        shop.once.enqueue(shop.charge.s(7))
        sandbox.sql("UPDATE {schema}.outbox SET since = since - interval '10 min'")
        events.append(shop.once._runtime.database, "operation.late_result", "charge:7", {})
        found = problems(shop)
    assert "allkeys-lru" in found["eviction"]
    assert "result-backend" not in found
    assert "10 min" in found["outbox"]
    assert "ops show charge:7" in found["late-results"]
    assert "Start a Celery worker" in found["relay"]
    assert "fsync is off" in found["durability"]


def test_missing_migration_is_a_finding(sandbox):
    found = problems(sandbox.load("apps.shop", migrate=False))
    assert list(found) == ["migrations"]
    assert found["migrations"].endswith("onceproof -A apps.shop migrate")


def test_every_server_that_is_down_is_named_without_its_password(sandbox):
    where = f"app:hunter22@127.0.0.1:{free_port()}/0"
    sandbox.env["ONCEPROOF_DATABASE_URL"] = f"postgresql://{where}"
    sandbox.env["CELERY_BROKER_URL"] = sandbox.env["CELERY_RESULT_BACKEND"] = f"redis://{where}"
    found = problems(sandbox.load("apps.shop", migrate=False))
    assert set(found) == {"postgres", "broker", "leases", "result-backend"}
    assert "hunter22" not in str(found)


@pytest.mark.parametrize(
    ("standbys", "commit", "level"),
    [
        ("", "on", "problem"),
        ("*", "local", "problem"),
        ("*", "on", "ok"),
        ("*", "remote_write", "ok"),
    ],
)
def test_replica_that_commits_do_not_wait_for_is_a_problem(standbys, commit, level):
    facts = HEALTHY._replace(
        replicas=1, synchronous_standby_names=standbys, synchronous_commit=commit
    )
    assert doctor.replicas(facts).level == level


def test_connected_replica_is_noticed(sandbox):
    shop = sandbox.load("apps.shop")
    with psycopg.connect(sandbox.database_url, replication="database", autocommit=True):
        assert "asynchronous" in problems(shop)["replicas"]


@pytest.mark.parametrize(
    "change",
    [
        {"fsync": "off"},
        {"synchronous_commit": "off"},
        {"is_standby": True},
        {"unlogged_tables": ["events"]},
    ],
)
def test_commit_that_a_crash_can_lose_is_a_problem(change):
    assert list(doctor.durability(HEALTHY)) == []
    assert [each.level for each in doctor.durability(HEALTHY._replace(**change))] == ["problem"]
