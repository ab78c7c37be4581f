"""Async tasks on each pool that runs them, and on one that cannot."""

import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from onceproof import OutcomeUnknown
from support.waiting import PATIENCE, eventually

APP = "apps.awaiting"
WORKERS = {
    "prefork": ("prefork", 2),
    "recycled": ("prefork", 1, "--max-tasks-per-child=2"),
    "threads": ("threads", 3),
    "solo": ("solo", 1),
    "gevent": ("gevent", 1),
}
on_each_pool = pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])


@pytest.fixture(scope="module")
def site(module_sandbox):
    """Each worker serves the queue of its name."""
    module_sandbox.sql("CREATE TABLE counter AS SELECT 0 AS n")
    site = module_sandbox.load(APP)
    site.workers = {
        queue: module_sandbox.worker(
            APP,
            pool=pool,
            concurrency=concurrency,
            args=["-Q", queue, *more],
            wait=False,
        )
        for queue, (pool, concurrency, *more) in WORKERS.items()
    }
    for worker in site.workers.values():
        worker.wait_ready()
    return site


class TellsThePort(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        port = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(port)))
        self.end_headers()
        self.wfile.write(port)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), TellsThePort) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def ended(site, key):
    return site.once.operations.wait(key, timeout=PATIENCE)


def assert_it_had_stopped(site, name):
    """Its last effect is the one that its `finally` records."""
    mine = [e["name"] for e in site.ledger.entries() if e["name"].endswith(f":{name}")]
    assert (mine[0], mine[-1]) == (f"tick:{name}", f"ended:{name}")


@pytest.mark.parametrize("pool", ["recycled", "threads", "solo"])
def test_a_client_is_kept_between_jobs_and_each_job_knows_itself(site, url, pool):
    seen = set()
    for n in range(3):
        sent = site.fetch.apply_async([f"{pool}{n}", url], queue=pool)
        told = sent.get(PATIENCE)
        assert (told["ids"], told["key"]) == ([sent.id] * 2, f"fetch:{pool}{n}")
        site.workers[pool].wait_for_log(f"[fetch:{pool}{n}] fetched")
        seen.add((told["pid"], told["port"]))
    assert len(seen) == len({pid for pid, _ in seen}) == (2 if pool == "recycled" else 1)


def test_jobs_share_the_loop_and_nothing_else(site):
    with site.ledger.hold("together") as gate:
        sent = [site.meet.apply_async(["together", n], queue="threads") for n in range(3)]
        gate.wait_for_arrival(3)
    told = [result.get(PATIENCE) for result in sent]
    assert [each[:2] for each in told] == [[sent[n].id, f"meet:together:{n}"] for n in range(3)]
    assert len({each[2] for each in told}) == 1


def test_each_member_of_a_pack_sees_its_own_request(site):
    made = site.once.enqueue_many([site.packed.s(n).set(queue="solo") for n in range(3)])
    assert [ended(site, operation.key).result for operation in made] == [[0], [1], [2]]


@on_each_pool
def test_retry_and_reconcile_work_in_coroutines(site, pool):
    assert site.flaky.apply_async(queue=pool).get(PATIENCE) == 2
    assert site.pay.apply_async([pool], queue=pool).get(PATIENCE) == f"pay:{pool}"


@on_each_pool
def test_steps_run_at_once(site, pool):
    with site.ledger.hold(pool) as gate:
        sent = site.order.apply_async([pool], queue=pool)
        gate.wait_for_arrival(2)
    assert sent.get(PATIENCE) == [f"order:{pool}#a", f"order:{pool}#b"]
    assert site.ledger.counts(f"order:{pool}#") == {f"order:{pool}#{n}": 1 for n in "abc"}


@on_each_pool
def test_a_soft_limit_stops_all_of_a_body_before_it_is_unknown(site, pool):
    name = f"soft-{pool}"
    if pool == "prefork":  # its clock also runs during the claim, so the signal is sent from here
        sent = site.endless.apply_async([name], queue=pool)
        os.kill(site.ledger.wait_for(f"tick:{name}")[0]["pid"], signal.SIGUSR1)
    else:
        sent = site.endless.apply_async([name], queue=pool, soft_time_limit=1)
    with pytest.raises(OutcomeUnknown, match="SoftTimeLimitExceeded"):
        sent.get(PATIENCE)
    assert_it_had_stopped(site, name)


@on_each_pool
def test_a_hard_limit_stops_a_body_that_ignores_cancellation(site, pool):
    name = f"hard-{pool}"
    site.stubborn.apply_async([name], queue=pool, time_limit=1)
    assert ended(site, f"stubborn:{name}").state == "outcome_unknown"
    ticks = site.ledger.count(f"tick:{name}")
    assert site.flaky.apply_async(queue=pool).get(PATIENCE) == 2
    assert site.ledger.count(f"tick:{name}") == ticks


@on_each_pool
@pytest.mark.parametrize(
    ("task", "state"), [("endless", "outcome_unknown"), ("polite", "cancelled")]
)
def test_cancel_interrupts_a_body_and_the_record_is_true(site, pool, task, state):
    name = f"cancel-{task}-{pool}"
    getattr(site, task).apply_async([name], queue=pool)
    site.ledger.wait_for(f"tick:{name}")
    site.once.operations.cancel(f"{task}:{name}")
    assert ended(site, f"{task}:{name}").state == state
    assert_it_had_stopped(site, name)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize("terminate", [False, True])
def test_revoke_interrupts_a_body(site, pool, terminate):
    name = f"revoke-{terminate}-{pool}"
    sent = site.endless.apply_async([name], queue=pool)
    site.ledger.wait_for(f"tick:{name}")
    site.app.control.revoke(sent.id, terminate=terminate, destination=[site.workers[pool].hostname])
    assert ended(site, f"endless:{name}").state == "outcome_unknown"
    assert_it_had_stopped(site, name)


def test_terminate_ends_a_process_whose_loop_is_blocked(site):
    sent = site.blocking.apply_async(["blocked"], queue="prefork")
    site.ledger.wait_for("tick:blocked")
    sent.revoke(terminate=True)
    assert ended(site, "blocking:blocked").state == "outcome_unknown"


def test_a_wait_for_a_row_does_not_stop_the_job_that_holds_it(site, module_sandbox):
    with site.ledger.hold("holding the row") as gate:
        first = site.count.apply_async([1], queue="threads")
        gate.wait_for_arrival()
        second = site.count.apply_async([2], queue="threads")
        eventually(lambda: site.ledger.count("counting:2") > 1, "the second to try again")
    first.get(PATIENCE)
    second.get(PATIENCE)
    assert module_sandbox.sql("SELECT n FROM counter") == [(2,)]


def test_gevent_refuses_by_name_before_any_effect(site):
    site.endless.apply_async(["green"], queue="gevent")
    operation = ended(site, "endless:green")
    assert operation.state == "failed"
    assert "endless is async, which cannot run under gevent" in operation.error
    assert site.ledger.count("tick:green") == 0
