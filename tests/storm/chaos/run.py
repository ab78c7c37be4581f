"""One storm, from starting its servers to gathering the facts."""

import sys
import time
from contextlib import ExitStack

from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.redis import LocalRedis
from storm.chaos import landings
from storm.chaos.facts import gather, handed_on
from storm.chaos.faults import Faults
from storm.chaos.fleet import APP
from storm.chaos.plan import plan
from storm.chaos.report import Outcome
from storm.chaos.sender import Sender, insist
from storm.chaos.timing import QUICK
from storm.deploy import NEW, OLD
from support.sandbox import REDIS_DATABASES, Sandbox
from support.standby import Standby

_LARGEST_BACKLOG = 1_200
_LOOK_EVERY = 1.0
_TELL_EVERY = 30.0
_OWED = """
    SELECT (SELECT count(*) FROM {schema}.outbox WHERE state <> 'kept')
        + (SELECT count(*) FROM {schema}.todos WHERE state IN ('running', 'awaiting_review'))
        + (SELECT count(*) FROM {schema}.runs r JOIN {schema}.todos t ON t.id = r.todo_id
            WHERE ended_at IS NULL AND NOT EXISTS (
                SELECT FROM {schema}.todos WHERE key = ANY(t.predecessors) AND state = 'failed'))
        + (SELECT count(*) FROM {schema}.operations WHERE state <> 'succeeded' AND parent IS NULL
            AND (state IN ('pending', 'running') OR due_at IS NOT NULL))
        + (SELECT count(DISTINCT join_id) FROM {schema}.join_changes)
        + (SELECT count(*) FROM {schema}.join_counts WHERE due_at IS NOT NULL)
"""


def run_storm(
    place, folder, *, seed, operations, faults, seconds, patience, sabotage=None, timing=QUICK
):
    """`place` is a `Loopback` or `Hosts`. Logs and ledgers go into `folder`."""
    with ExitStack() as cleanup:
        postgres = LocalPostgres()
        cleanup.callback(postgres.close)
        postgres.settings |= place.postgres_settings(postgres.folder)
        postgres.start()
        redis = LocalRedis(settings={"databases": REDIS_DATABASES, **place.redis_settings()})
        cleanup.enter_context(redis)
        env = {"STORM_SABOTAGE": None, **timing.env(), **landings.set_up(folder)}
        sandbox = cleanup.enter_context(Sandbox(postgres, redis, folder, env))
        releases = {OLD: sandbox.load(APP), NEW: sandbox.load("storm.chaos.new_sender")}
        for module in releases.values():
            cleanup.callback(module.once._runtime.close)
        sandbox.env["STORM_SABOTAGE"] = sabotage  # for the workers only
        sandbox.sql("CREATE TABLE writes (name text)")
        needs_standby = "lagging standby" in place.fault_shares
        standby = cleanup.enter_context(Standby(postgres)) if needs_standby else None
        storm = _Storm(sandbox, standby, releases, place, patience, timing)
        cleanup.callback(storm.faults.close)
        return storm.run(plan(seed, operations, faults, place.fault_shares, timing), seconds)


class _Storm:
    def __init__(self, sandbox, standby, releases, place, patience, timing):
        self._sandbox, self._outside, self._place = sandbox, releases[OLD].outside, place
        self._patience, self._timing = patience, timing
        self._posts = place.posts(sandbox, standby)
        self._sender = Sender(sandbox, releases)
        self.faults = Faults(sandbox, standby, self._posts, self._sender, self._outside.diary)
        self._started_at = self._told_at = time.monotonic()

    def run(self, beats, seconds):
        self.faults.revive_workers()
        self.faults.wait_for_calm()
        self._started_at = time.monotonic()
        self._rage(beats, seconds / len(beats))
        self.faults.wait_for_calm()
        calm_at = time.monotonic()
        self._wait_until_owed_at_most(0)
        rest_at = time.monotonic()
        self.faults.wait_for_calm()
        for post in self._posts:
            post.worker.kill()
        diary = self._outside.diary.entries()
        facts = gather(self._sandbox, self._sender, self._outside, diary, self._timing)
        remarks = [
            f"{self._sender.duplicates:,} duplicates and {len(facts.cancelled):,} cancels",
            f"{self._sender.delays:,} calls of delay(), none sent again once it was acknowledged",
            f"{self._sender.refused:,} times delay() or a canvas was refused, and tried again",
            f"{handed_on(diary)} requests were handed to a second process",
            f"longest pause {self.faults.longest_pause:.1f} s",
            f"lease_ttl {self._timing.lease_ttl:g} s; settle_time {self._timing.settle_time:g} s",
            f"{sum(post.exits for post in self._posts)} workers exited by themselves",
            f"{calm_at - self._started_at:.0f} s of faults, then {rest_at - calm_at:.0f} s of calm",
            *self._place.remarks(diary),
        ]
        outcome = Outcome(facts, self.faults.inflicted, remarks)
        if not outcome.promises_held:
            self._save_tables()
        return outcome

    def _save_tables(self):
        """The database goes with the storm, and a breach is traced through it."""
        tables = ("events", "outbox", "verdicts", "operations", "joins", "join_members", "waits")
        for table in (*tables, "gates"):
            rows = self._sandbox.sql(f"SELECT to_jsonb(t)::text FROM {{schema}}.{table} t")
            text = "".join(f"{row}\n" for (row,) in rows)
            (self._sandbox.folder / f"{table}.jsonl").write_text(text)

    def _rage(self, beats, period):
        """A slow machine stretches the storm, so that faults and work stay side by side."""
        look_at = next_at = time.monotonic()
        for beat in beats:
            self._sender.send(beat)
            if beat.fault:
                self.faults.begin(beat.fault)
            if time.monotonic() >= look_at:
                if not self._wait_until_owed_at_most(_LARGEST_BACKLOG):
                    return
                look_at = time.monotonic() + _LOOK_EVERY
            next_at = max(next_at + period, time.monotonic() - 5.0)
            time.sleep(max(0.0, next_at - time.monotonic()))

    def _wait_until_owed_at_most(self, most):
        """False if nothing more ends for a long time. No deadline: work may merely be slow."""
        least, progress_at = float("inf"), time.monotonic()
        while time.monotonic() - progress_at < self._patience:
            self.faults.revive_workers()
            self._sender.approve_plans()
            self._sender.signal_waiters()
            [(owed,)] = insist(lambda: self._sandbox.sql(_OWED))
            self._tell(owed)
            if owed <= most:
                return True
            if owed < least:
                least, progress_at = owed, time.monotonic()
            time.sleep(_LOOK_EVERY / 2)
        return False

    def _tell(self, owed):
        if time.monotonic() - self._told_at >= _TELL_EVERY:
            self._told_at = time.monotonic()
            print(
                f"{self._told_at - self._started_at:4.0f} s: {len(self._sender.jobs):,} sent, "
                f"{self.faults.inflicted.total()} faults, {owed:,} endings and answers owed",
                file=sys.stderr,
            )
