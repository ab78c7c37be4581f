"""`prune` and `forget` reach joins that have ended, and spare what live ones need."""

import pytest

from onceproof import StaleDecision
from onceproof.jobs.joins import members
from onceproof.jobs.joins.firing import Handler
from onceproof.models import joins
from support.commands import Commands
from support.todos import everything_stored


class Site:
    """No worker: calls are direct, and so is the firing."""

    def __init__(self, sandbox):
        self.tasks = tasks = sandbox.load("apps.batches")
        self.once, self.run, self.runtime = tasks.once, Commands(tasks), tasks.once._runtime
        self.database, self.fired = self.runtime.database, []
        self.runtime.join_kinds["test"] = Handler(self._fire, lambda *_: None)

    def _fire(self, transaction, join, _):
        self.fired.append([each.result for each in members.in_order(transaction, join.id)])

    def ended(self, name, trouble=None):
        self.tasks.send.apply((name, trouble))
        return f"send:{name}"

    def chord(self, id_, *keys):
        joins.open_join(self.database, id_, "test", f"the body of {id_}")
        members.add(self.database, id_, [(key, place) for place, key in enumerate(keys)])
        joins.close(self.database, id_, len(keys))
        self.fire()

    def fire(self):
        self.runtime.flush()
        while self.runtime.new_firing().run_once():
            pass

    def prune(self, *options):
        return self.run.json("prune", "--older-than=0s", "--yes", *options)


@pytest.fixture
def site(sandbox):
    return Site(sandbox)


def test_a_live_chord_keeps_its_members_receipts_until_it_has_fired(site):
    done, unknown = site.ended("done"), site.ended("unknown", "timeout")
    site.chord("live", done, unknown)
    with pytest.raises(StaleDecision, match="still needs its result"):
        site.once.operations.forget(done)
    pruned = site.prune("--drop-keys")
    assert (pruned["selected"], pruned["operations_erased"], pruned["keys_dropped"]) == (0, 0, 0)

    site.once.operations.resolve(site.once.operations.get(unknown), "applied", "on-call", 7)
    site.fire()

    assert site.fired == [["null", "7"]]
    assert site.once.operations.forget(done).args == []
    assert site.prune("--drop-keys")["groups_and_chords_dropped"] == 1
    assert site.once.operations.get(done) is None


def test_a_failed_chord_is_erased_with_its_members_and_never_fires(site, sandbox):
    done, failed = site.ended("done"), site.ended("failed", "refused")
    site.chord("forgotten", done, failed)
    site.chord("pruned", site.ended("other"), site.ended("other failed", "refused"))

    site.once.operations.forget(done)
    assert "body of forgotten" not in everything_stored(sandbox)
    sandbox.sql("UPDATE {schema}.operations SET state = 'succeeded' WHERE key = %s", [failed])
    site.fire()
    assert site.fired == []

    assert site.run.json("prune --older-than=1h --yes")["chords_erased"] == 0
    assert "body of pruned" in everything_stored(sandbox)
    pruned = site.prune()
    assert (pruned["chords_erased"], pruned["operations_erased"]) == (1, pruned["selected"])
    assert "body of pruned" not in everything_stored(sandbox)
    assert site.once.operations.get("send:other").args == []


def test_a_group_outlasts_its_members_data_and_goes_with_their_keys(site, sandbox):
    once, tasks = site.once, site.tasks
    done, unknown = site.ended("done"), site.ended("unknown", "timeout")
    calls = [tasks.send.s("done", None), tasks.send.s("unknown", "timeout")]
    once.enqueue_many(calls, group="live", then=tasks.report.s("a private remark"))
    site.ended("alone")
    once.enqueue_many([tasks.send.s("alone", None)], group="never closed")
    site.fire()

    pruned = site.prune("--drop-keys")
    assert (pruned["groups_and_chords_dropped"], pruned["keys_dropped"]) == (1, 1)
    assert once.groups.get("never closed") is None
    assert once.operations.get(done).args == []

    once.operations.resolve(once.operations.get(unknown), "applied", by="on-call")
    site.fire()
    assert once.operations.get("then:live").args[0]["succeeded"] == 2
    assert joins.payload_of(site.database, "group:live") is None
    site.prune("--drop-keys")
    for table in ("joins", "join_members", "join_counts", "join_changes"):
        assert sandbox.sql(f"SELECT * FROM {{schema}}.{table}") == []
