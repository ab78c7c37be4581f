"""Where Celery goes on ahead of a member's receipt, nobody can act on that too soon."""

import re
from contextlib import closing
from functools import partial
from unittest import mock

import pytest

from onceproof import Throttled
from onceproof.jobs.execution import sharing_pack
from onceproof.jobs.execution.delivery import Delivery
from onceproof.jobs.execution.pack import Member
from onceproof.jobs.execution.sharing_pack import SharingPack, may_share_commits
from onceproof.jobs.liveness.recovery import Recovery
from onceproof.tasks.task import OnceTask, define
from support.packs import ended, send, until_it_happens
from support.waiting import eventually

IS_BLOCKED = """
    SELECT query FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event = 'transactionid'
"""


@pytest.fixture(scope="module")
def site(module_sandbox):
    site = module_sandbox.load("apps.unwatched")
    site.worker = module_sandbox.worker("apps.unwatched", pool="prefork", concurrency=2)
    site.sql = module_sandbox.sql
    return site


def runs(site, made):
    return [[entry["retries"] for entry in site.ledger.entries(one.key)] for one in made]


def test_neither_the_result_nor_the_next_body_comes_before_the_receipt(site):
    def run(prefix):
        with site.ledger.hold(f"mail:{prefix}0"):
            made = send(site, site.mail, prefix, ["hold up the receipt", "ok"])
            [(statement,)] = eventually(lambda: site.sql(IS_BLOCKED), "the receipt to wait")
            if has_gone_on := "claimed AS" in statement:
                site.worker.wait_for_log(f"[{made[0].task_id}] succeeded")
                first, second = ([e["pid"] for e in site.ledger.entries(it.key)] for it in made)
                assert first[0] not in second
            assert site.app.backend.get_state(made[0].task_id) == "PENDING"
        results = [site.app.AsyncResult(one.task_id).get(60) for one in made]
        assert results == [f"{prefix}0", f"{prefix}1"]
        return has_gone_on

    until_it_happens(run, "a receipt that carries a claim")


def test_members_that_are_safe_to_repeat_share_their_commits(site):
    commits = "SELECT count(DISTINCT xmin::text) FROM {schema}.operations WHERE key = ANY(%s)"

    def run(prefix):
        made = send(site, site.upsert, f"share{prefix}", ["ok"] * 20)
        assert [one.result for one in ended(site, made)] == [f"share{prefix}{n}" for n in range(20)]
        assert runs(site, made) == [[0]] * 20
        return site.sql(commits, [[one.key for one in made]])[0][0] < 20

    until_it_happens(run, "a shared commit")


def test_one_that_kills_its_process_makes_no_other_run_again(site):
    def run(prefix):
        made = send(site, site.upsert, f"kill{prefix}", ["ok"] * 3 + ["die"] + ["ok"] * 3)
        found = ended(site, made)
        assert runs(site, made) == [[0]] * 3 + [[0, 1]] + [[0]] * 3
        assert [one.result for one in found] == [f"kill{prefix}{n}" for n in range(7)]
        return found[4].attempt == 2

    until_it_happens(run, "a claim that was made ahead")


def test_a_slow_one_holds_up_neither_the_receipts_before_it_nor_the_claims_after_it(site):
    def run(prefix):
        with site.ledger.hold(f"upsert:slow{prefix}3"):
            made = send(site, site.upsert, f"slow{prefix}", ["ok"] * 3 + ["wait"] + ["ok"] * 3)
            others = ended(site, made[:3] + made[4:])
        ended(site, made)
        assert runs(site, made) == [[0]] * 7
        return others[3].attempt == 2

    until_it_happens(run, "a claim that was made ahead")
    owed = "SELECT 1 FROM {schema}.outbox WHERE starts_with(key, 'upsert:slow')"
    eventually(lambda: not site.sql(owed), "their messages to be cleared")
    successes = re.findall(r"succeeded in .*: '(slow.*)'", site.worker.output())
    assert len(successes) == len(set(successes))
    assert "Traceback" not in site.worker.output()


@pytest.fixture
def idle(sandbox, monkeypatch):
    """With no worker, and leases that no slow machine outlasts."""
    site = sandbox.load("apps.unwatched")
    site.sql = sandbox.sql
    monkeypatch.setattr(site.once._runtime.guard.claims, "ttl", 3600)
    return site


class Stride:
    """A pack in this process, whose members after the first are all claimed together."""

    def __init__(self, site, name):
        self.guard, self.definition = site.once._runtime.guard, site.upsert._definition
        calls = [site.upsert.s(f"{name}{n}") for n in range(4)]
        self.made, self.ran = site.once.enqueue_many(calls), []
        members = [Member(one.key, one.task_id, one.args, {}) for one in self.made]
        shared = self.guard.attempts, self.guard.claims, self.guard.heartbeats.get()
        self.pack = SharingPack(*shared, self.definition, members, name, lambda: True)
        with mock.patch.multiple(sharing_pack, _STRIDE=1e6, _STALE_AFTER=1e6):
            self.deliver(0)
            self.deliver(1)

    def deliver(self, place, error=None):
        one = self.made[place]
        call = one.key, None, one.task_id, one.args, {}
        body = partial(self._body, place, error)
        self.guard.run(Delivery(self.definition, *call, body, None, "unused"), self.pack)

    def _body(self, place, error, *_):
        self.ran.append(place)
        if error:
            raise error


@pytest.mark.parametrize(
    ("hinder", "ran", "last_states"),
    [("cancel", [0, 1, 3], ["cancelled", "succeeded"]), ("pause", [0, 1], ["pending"] * 2)],
)
def test_a_claim_that_has_waited_yields_to_a_cancel_or_a_pause(idle, hinder, ran, last_states):
    stride, operations = Stride(idle, hinder), idle.once.operations
    with closing(stride.pack), mock.patch.object(sharing_pack, "_STALE_AFTER", 0):
        assert str(operations.get(stride.made[2].key).state) == "running"
        getattr(operations, hinder)(stride.made[2].key if hinder == "cancel" else "upsert", by="me")
        stride.deliver(2)
        stride.deliver(3)
    assert stride.ran == ran
    assert [str(operations.get(one.key).state) for one in stride.made[2:]] == last_states


def test_none_begins_after_the_provider_has_throttled_one(idle):
    stride = Stride(idle, "throttled")
    with closing(stride.pack), mock.patch.object(sharing_pack, "_STALE_AFTER", 1e6):
        stride.deliver(2, Throttled(retry_after=600))
        stride.deliver(3)
    assert stride.ran == [0, 1, 2]


def test_a_shared_claim_that_falls_silent_spends_no_retry(idle):
    stride = Stride(idle, "silent")
    keys = [one.key for one in stride.made[1:]]
    stride.pack.trail.abandon()
    idle.sql(
        "UPDATE {schema}.operations SET alive_until = now() - '1 s'::interval WHERE key = ANY(%s)",
        [keys],
    )
    recovery = Recovery(stride.guard.attempts.database, idle.once._runtime.leases)
    for key in keys:
        recovery._give_up((key, stride.pack._token))
    rows = "SELECT state, retries, maybe_applied FROM {schema}.operations WHERE key = ANY(%s)"
    assert idle.sql(rows, [keys]) == [("pending", 0, True)] * 3


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, True),
        ({"key_window": None}, True),
        ({"key_window": 600}, False),
        ({"max_retries": 0}, False),
        ({"concurrency_key": "{name}"}, False),
        ({"effect": "at_most_once"}, False),
        ({"effect": "transactional"}, False),
    ],
)
def test_only_those_share_whom_a_crash_leaves_another_run(options, shares):
    given = {"effect": "idempotent", **options}
    definition = define("upsert", lambda name: None, OnceTask, given, is_method=False)
    assert may_share_commits(definition) is shares
