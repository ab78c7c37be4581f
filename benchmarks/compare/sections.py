"""What is measured of single jobs and of pipelines."""

import collections
import random
import time
from contextlib import ExitStack
from itertools import chain, groupby

from .contenders import (
    BARE,
    BOTH_ON_DEFAULTS,
    CANDIDATES,
    DBOS,
    DBOS_STEP,
    DELAYED,
    GROUPS,
    IDEMPOTENT,
    IN_PACKS,
    ON_DEFAULTS,
    ONCEPROOF,
    PGQUEUER,
    PROCRASTINATE,
    RECONCILING,
    SENDERS,
    UNDER_KEYS,
    WITH_RESULTS,
)
from .queue_watch import QUEUE, LostMessage, counting_pushes
from .stage import Stage, side_by_side
from .turns import drains, in_turns, median_delay, wait

DRAIN = "Drain, jobs/s"
ENQUEUE = "Enqueue, jobs/s"
AT_ONCE = "Onceproof, 20,000 at once"
LATENCY = "Idle latency p50, ms"
PIPELINES = "Pipelines with no-op steps, per s"
SCALE = "Drain at scale, jobs/s"
DELAY = "Send with .delay(), jobs/s"
GROUP = "Read a group's counts, ms"
PEERS = (BARE, ONCEPROOF, PGQUEUER, PROCRASTINATE, DBOS)


def drain(postgres, figures, options):
    """Drain rate, and the CPU that a job takes."""
    contenders = _chosen(
        (*PEERS, *BOTH_ON_DEFAULTS, IDEMPOTENT, WITH_RESULTS, *UNDER_KEYS, DBOS_STEP), options
    )
    with side_by_side(postgres, contenders) as stages:
        for who, drained in drains(stages, options.rounds, options.jobs):
            figures.add(DRAIN, who.label, drained.rate)
            for part in ("workers", "postgres", "redis"):
                figures.add(f"CPU of {part}, ms a job", who.label, getattr(drained, part))


def enqueue(postgres, figures, options):
    """Enqueue rates, with no worker running."""
    count = max(options.jobs // 3, 40)
    contenders = _chosen((*chain(*SENDERS), ONCEPROOF, BARE, PROCRASTINATE, DBOS), options)
    with ExitStack() as stack:
        stages = [stack.enter_context(Stage(postgres, one)) for one in contenders]
        for stage in chain(*in_turns(stages, options.rounds)):
            figures.add(ENQUEUE, stage.contender.label, stage.drive("one_at_a_time", count))
            if stage.contender is ONCEPROOF:
                figures.add(ENQUEUE, AT_ONCE, 20_000 / stage.drive("many", 20_000))


def latency(postgres, figures, options):
    """From the enqueue to the effect, on idle workers."""
    with side_by_side(postgres, _chosen((*PEERS, DELAYED), options)) as stages:
        for stage in chain(*in_turns(stages, options.rounds)):
            figures.add(LATENCY, stage.contender.label, median_delay(stage, "paced"))


def behind_slow(postgres, figures, options):
    """The wait of a quick job behind one of its pack that turns out slow."""
    contenders = [ON_DEFAULTS.but(f"a job of {seconds} s", slow=seconds) for seconds in (0.1, 3)]
    with side_by_side(postgres, contenders) as stages:
        for stage in chain(*in_turns(stages, options.rounds)):
            stage.drive("many", 1000)
            with stage.turn():
                times = {int(number) % 1000: at for number, at in stage.effects(1000)}
            began = times[500] - stage.contender.settings["slow"]
            figures.add("Wait behind a slow job, s", stage.contender.label, times[501] - began)


def delay(postgres, figures, options):
    """The rate of .delay(), while one worker takes what is sent."""
    count = max(options.jobs // 3, 40)
    with side_by_side(postgres, chain(*SENDERS)) as stages:
        for stage in chain(*in_turns(stages, options.rounds)):
            with stage.turn():
                figures.add(DELAY, stage.contender.label, stage.drive("one_at_a_time", count))
                stage.effects(count)


def losses(postgres, figures, options):
    """Until a message that is taken out of Redis is sent again, behind a backlog."""
    with Stage(postgres, ON_DEFAULTS.but(seconds=0.1)) as stage:
        stage.warm_up(20)
        stage.drive("many_slow", options.large)
        for where, place in (("head", 0), ("middle", 0.5)) * max(options.rounds // 2, 1):
            wait(lambda: stage.redis.llen(QUEUE) >= 10)
            lost, started = LostMessage(stage.redis, place), time.monotonic()
            wait(lost.is_back, every=0.25)
            label = f"at the queue's {where}, of {options.large:,}"
            figures.add("A lost message is sent again, s", label, time.monotonic() - started)


def copies(postgres, figures, options):
    """Messages put into Redis more than once, with no fault, while they wait for long."""
    per_minute = 8 * 60 / options.hold
    cases = (
        (ON_DEFAULTS.but("prefetched behind long jobs", seconds=options.hold), "many_slow", 2),
        (ON_DEFAULTS.but("under a rate_limit", rate_limit=f"{per_minute}/m"), "many_limited", 10),
    )
    backlog = options.jobs // 2
    with ExitStack() as stack:
        running = []
        for contender, verb, count in cases:  # they mostly wait, so they run at the same time
            stage = stack.enter_context(Stage(postgres, contender))
            stage.warm_up(20)
            counting = stack.enter_context(ExitStack())
            pushes = counting.enter_context(counting_pushes(stage.redis))
            stage.drive(verb, count)
            stage.drive("many", backlog)
            running.append((stage, counting, pushes, count + backlog))
        for stage, counting, pushes, jobs in running:
            stage.effects(jobs)
            counting.close()
            if len(pushes) != jobs:
                raise SystemExit(f"Only {len(pushes)} of {jobs} messages were seen in Redis.")
            label = f"{jobs:,} jobs, {stage.contender.label}"
            figures.add("Copies with no fault", label, pushes.total() - jobs)


def groups(postgres, figures, options):
    """Reading the counts of a small group and of a large one, whose first members have ended."""
    sizes = dict(zip((one.label for one in GROUPS), (options.large, 100), strict=True))
    with side_by_side(postgres, GROUPS, warm_up=20) as stages:
        for stage in stages:
            size = sizes[stage.contender.label]
            stage.drive("add_to_group", size)
            with stage.turn():
                ended = min(size, options.jobs)
                wait(lambda stage=stage, ended=ended: stage.redis.llen("effects") >= ended)
        for stage in chain(*in_turns(stages, options.rounds)):
            milliseconds, members = stage.drive("read_group")
            if members != sizes[stage.contender.label]:
                raise SystemExit(f"The {stage.contender.label} counts {members} members.")
            figures.add(GROUP, stage.contender.label, milliseconds)


def kills(postgres, figures, options):
    """Effects applied twice when every worker is killed three times in mid-job."""
    moments = random.Random(1)
    for peer in _chosen((*PEERS, RECONCILING, IN_PACKS), options):
        jobs, before_a_kill = 120 * peer.backlog, 12 * peer.backlog
        pool = {"pool": "threads", "prefetch": 1} if peer.module in ("bare", "guarded") else {}
        pause = peer.settings.get("pause", 0.2)
        with Stage(postgres, peer.but(workers=2, slots=4, pause=pause, **pool)) as stage:
            stage.drive("many", jobs)
            for _ in range(3):
                enough = stage.redis.llen("started") + before_a_kill
                stage.start_workers()
                wait(lambda enough=enough: stage.redis.llen("started") >= enough)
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


def pipelines(postgres, figures, options):
    """Verified pipelines, beside the same canvas with no guard."""
    contenders = [one.but(pipelines=True, results=True) for one in (BARE, ONCEPROOF)]
    with side_by_side(postgres, contenders, warm_up=20) as stages:
        for who, drained in drains(stages, options.rounds, options.jobs // 15):
            figures.add(PIPELINES, who.label, drained.rate)


def concurrency(postgres, figures, options):
    """The wait of one concurrency key behind the backlog of a busy one."""
    with side_by_side(postgres, UNDER_KEYS[:1]) as stages:
        for _ in range(options.rounds):
            stages[0].drive("park", options.jobs)
            stages[0].drive("many", 1)
            label = f"{options.jobs:,} of a busy key"
            figures.add("Another key's wait, s", label, 1 / stages[0].drain(1).rate)


def scale(postgres, figures, options):
    """Draining with a million operations stored, and with ten times the backlog."""
    contenders = (
        ONCEPROOF.but("a million stored"),
        ONCEPROOF.but("few stored"),
        ONCEPROOF.but("ten times the backlog", backlog=10),
    )
    with side_by_side(postgres, contenders) as stages:
        stages[0].drive("store_finished", 1_000_000)
        _index_history(stages[0])
        for stage in stages:
            stage.sql("VACUUM ANALYZE")
        stages[0].administer("CHECKPOINT")
        for who, drained in drains(stages, options.rounds, options.jobs):
            figures.add(SCALE, who.label, drained.rate)


def _index_history(stage):
    """Workers index events for search as they come. These came all at once."""
    is_indexed = """SELECT max(position) = (SELECT position FROM onceproof.summary_cursor)
        FROM onceproof.events"""
    stage.drive("many", 1)
    with stage.turn():
        stage.effects(1)
        wait(lambda: stage.sql(is_indexed), every=0.5, patience=600)


def memory(postgres, figures, options):
    """A default worker's memory under long use, and what it costs when idle."""

    def note(stage, when):
        for process, mib in stage.memory().items():
            figures.add(f"Memory of the {process}, MiB", when, mib)

    with Stage(postgres, BOTH_ON_DEFAULTS[1]) as stage:
        stage.warm_up(options.jobs)
        note(stage, BARE.label)
    with Stage(postgres, ON_DEFAULTS) as stage:
        stage.warm_up(options.jobs)
        note(stage, ONCEPROOF.label)
        _idle(stage, figures, "nothing waiting")
        half = options.long_run // 2
        for done in (half, 2 * half):
            stage.drive("many", half)
            stage.effects(half)
            note(stage, f"after {done:,} operations")
        stage.drive("delay_for_a_day", half)
        stage.drive("park", half)
        count = "SELECT count(*) FROM onceproof.outbox WHERE state = 'parked'"
        wait(lambda: stage.sql(count) >= half, every=2, patience=1200)
        note(stage, f"with {half:,} delayed and {half:,} parked")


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


def settings(postgres, figures, options):
    """The drain rate of each candidate setting."""
    for _, alike in groupby(_chosen(CANDIDATES, options), lambda candidate: candidate.label):
        with side_by_side(postgres, alike) as stages:
            for who, drained in drains(stages, options.rounds, options.jobs):
                figures.add("Drain by setting, jobs/s", f"{who.label}: {who.setting}", drained.rate)


def _chosen(contenders, options):
    return [one for one in contenders if not options.only or one.module in options.only]


def _wait_for_quiet(stage, seconds):
    seen = None
    while seen != (seen := stage.redis.llen("started")):
        time.sleep(seconds)
