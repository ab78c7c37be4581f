"""What is measured. Figures drift, so contenders take turns within each round."""

import collections
import random
import statistics
import time

from .contenders import (
    BARE,
    BATCHED,
    CANDIDATES,
    DBOS,
    DBOS_STEP,
    ONCEPROOF,
    PROCRASTINATE,
    RECONCILING,
    WITH_RESULTS,
)
from .stage import Stage

DRAIN = "Drain, jobs/s"
ENQUEUE = "Enqueue one at a time, jobs/s"
ENQUEUE_MANY = "Enqueue 20,000 at once, s"
LATENCY = "Idle latency p50, ms"
PIPELINES = "Pipelines with no-op steps, per s"
SCALE = "Drain at scale, jobs/s"
PEERS = (BARE, ONCEPROOF, PROCRASTINATE, DBOS)


def drain(servers, figures, options):
    """Drain rate, enqueue rate and idle latency."""
    for _ in range(options.rounds):
        for contender in (*PEERS, DBOS_STEP, WITH_RESULTS, BATCHED):
            if not options.only or contender.module in options.only:
                with Stage(servers, contender) as stage:
                    _drain_once(stage, figures, options.jobs)


def _drain_once(stage, figures, jobs):
    contender = stage.contender
    stage.warm_up()
    figures.add(DRAIN, contender.label, stage.drain_rate(jobs * (5 if contender is BATCHED else 1)))
    if contender not in PEERS:
        return
    stage.wait_until_idle()
    sent = stage.drive("paced", 70)
    delays = [at - sent[number] for number, at in stage.effects(70)[10:]]
    figures.add(LATENCY, contender.label, statistics.median(delays) * 1000)
    stage.kill_workers()
    figures.add(ENQUEUE, contender.label, stage.drive("one_at_a_time", 1000))
    if contender is ONCEPROOF:
        figures.add(ENQUEUE_MANY, contender.label, stage.drive("many", 20_000))


def kills(servers, figures, _options):
    """Effects applied twice when every worker is killed three times in mid-job."""
    jobs, moments = 120, random.Random(1)
    for peer in (*PEERS, RECONCILING):
        pool = {"pool": "threads", "prefetch": 1} if peer.module in ("bare", "guarded") else {}
        with Stage(servers, peer.but(workers=2, slots=4, pause=0.2, **pool)) as stage:
            stage.drive("many", jobs)
            for _ in range(3):
                started = stage.redis.llen("started")
                stage.start_workers()
                _wait(lambda started=started: stage.redis.llen("started") >= started + 12)
                time.sleep(moments.uniform(0, 0.4))
                stage.kill_workers()
            cut_off = stage.redis.llen("started") - stage.redis.llen("finished")
            stage.start_workers()
            _wait_for_quiet(stage, 9)
            applied = collections.Counter(
                e.split()[0] for e in stage.redis.lrange("effects", 0, -1)
            )
            figures.add("Attempts cut off by SIGKILL", peer.label, cut_off)
            figures.add("Effects applied twice", peer.label, sum(n > 1 for n in applied.values()))
            figures.add("Effects not applied", peer.label, jobs - len(applied))
            if peer.module == "guarded":
                unknown = (
                    "SELECT count(*) FROM onceproof.operations WHERE state = 'outcome_unknown'"
                )
                figures.add("Recorded as outcome_unknown", peer.label, stage.sql(unknown))


def pipelines(servers, figures, options):
    """Verified pipelines, beside the same canvas with no guard."""
    for _ in range(options.rounds):
        for contender in (BARE, ONCEPROOF):
            with Stage(servers, contender.but(pipelines=True, results=True)) as stage:
                stage.warm_up(20)
                figures.add(PIPELINES, contender.label, stage.drain_rate(options.jobs // 15))


def scale(servers, figures, options):
    """Draining with a million operations stored, and with ten times the backlog."""
    with Stage(servers, ONCEPROOF) as full:
        full.warm_up()
        full.kill_workers()
        full.drive("store_finished", 1_000_000)
        for round_ in range(options.rounds):
            with Stage(servers, ONCEPROOF) as empty:
                empty.warm_up()
                figures.add(SCALE, "empty tables", empty.drain_rate(options.jobs))
                if round_ == 0:
                    figures.add(SCALE, "ten times the backlog", empty.drain_rate(options.jobs * 10))
            full.warm_up()
            figures.add(SCALE, "a million stored", full.drain_rate(options.jobs))
            full.kill_workers()


def memory(servers, figures, options):
    """One worker's memory under long use, and what it costs when idle."""
    with Stage(servers, BARE.but(workers=1)) as stage:
        stage.warm_up(options.jobs)
        figures.add("Worker memory, MiB", BARE.label, stage.memory())
    with Stage(servers, ONCEPROOF.but(workers=1)) as stage:
        stage.warm_up(options.jobs)
        figures.add("Worker memory, MiB", ONCEPROOF.label, stage.memory())
        _idle(stage, figures, "nothing waiting")
    with Stage(servers, ONCEPROOF) as stage:
        stage.warm_up(options.jobs)
        figures.add("Worker memory, MiB", "before the long run", stage.memory())
        stage.drain_rate(options.long_run)
        figures.add("Worker memory, MiB", f"after {options.long_run:,} operations", stage.memory())
        delayed, parked = options.long_run * 9 // 20, options.long_run // 20
        stage.drive("delay_for_a_day", delayed)
        stage.drive("park", parked)
        count = "SELECT count(*) FROM onceproof.outbox WHERE state = 'parked'"
        _wait(lambda: stage.sql(count) >= parked, every=2, patience=1200)
        label = f"with {delayed:,} delayed and {parked:,} parked"
        figures.add("Worker memory, MiB", label, stage.memory())


def _idle(stage, figures, label):
    """Each of an idle worker's statements is a transaction of its own."""
    seconds = 20
    count = f"""
        SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = '{stage.database}'
    """
    time.sleep(11)  # Postgres reports a session's counts up to ten seconds late
    cpu, statements = stage.cpu_seconds(), stage.sql(count)
    time.sleep(seconds)
    figures.add("Idle worker, % of a core", label, (stage.cpu_seconds() - cpu) / seconds * 100)
    figures.add("Idle worker, statements/s", label, (stage.sql(count) - statements) / seconds)


def settings(servers, figures, options):
    """The drain rate of each candidate setting."""
    for candidate in CANDIDATES:
        if not options.only or candidate.module in options.only:
            with Stage(servers, candidate) as stage:
                stage.warm_up()
                label = f"{candidate.label}: {candidate.setting}"
                figures.add("Drain by setting, jobs/s", label, stage.drain_rate(options.jobs))


def _wait(condition, every=0.01, patience=120):
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("The benchmark stalled.")
        time.sleep(every)


def _wait_for_quiet(stage, seconds):
    seen = None
    while seen != (seen := stage.redis.llen("started")):
        time.sleep(seconds)
