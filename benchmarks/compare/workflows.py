"""What is measured of workflows."""

from itertools import chain

from .contenders import DBOS, DBOS_FIVE_STEPS, FIVE_STEPS, WORKFLOWS
from .stage import Stage, side_by_side
from .turns import drains, in_turns, median_delay

RATE = "Workflows of five steps, per s"
WAKING = "Until the body runs, p50, ms"
BESIDE_SLEEPERS = "Drain beside sleepers, jobs/s"
REPLAY = "Replay, ms a step"


def steps(postgres, figures, options):
    """Workflows of five steps, beside DBOS at the fastest of three settings."""
    count = max(options.jobs // 6, 1)
    with side_by_side(postgres, (FIVE_STEPS, *DBOS_FIVE_STEPS), warm_up=60) as stages:
        for who, drained in drains(stages, options.rounds, count):
            figures.add(RATE, who.label, drained.rate)
            for part in ("workers", "postgres"):
                figures.add(f"CPU of {part}, ms a workflow", who.label, getattr(drained, part))
    fastest = max(DBOS_FIVE_STEPS, key=lambda one: figures.median(RATE, one.label))
    figures.add_ratios(RATE, FIVE_STEPS.label, fastest.label, "at least 1.5")


def signals(postgres, figures, options):
    """From a signal to its waiter's going on, beside a new job's start, on idle workers."""
    with side_by_side(postgres, (WORKFLOWS, DBOS)) as (ours, dbos):
        cases = (
            ("Onceproof, new job", ours, "paced"),
            ("Onceproof, signal", ours, "paced_signals"),
            ("DBOS, send and recv", dbos, "paced_signals"),
        )
        for label, stage, verb in chain(*in_turns(cases, options.rounds)):
            figures.add(WAKING, label, median_delay(stage, verb))
    figures.add_ratios(WAKING, "Onceproof, signal", "Onceproof, new job", "at most 1")
    figures.add_ratios(WAKING, "Onceproof, signal", "DBOS, send and recv")


def sleepers(postgres, figures, options):
    """What sleeping workflows add to a worker's memory, and take from its drain rate."""
    contenders = many, none = [WORKFLOWS.but(f"{n:,} sleepers") for n in (options.large, 0)]
    real = min(options.jobs, options.large)
    with side_by_side(postgres, contenders) as stages:
        stage = stages[0]
        before = [each.memory_of_each() for each in stages]
        with stage.turn():
            stage.drive("put_to_sleep", real)
        if options.large > real:
            stage.drive("copy_sleep", options.large - real)
        for each in stages:
            each.sql("VACUUM ANALYZE")
        stage.administer("CHECKPOINT")
        for who, drained in drains(stages, options.rounds, options.jobs):
            figures.add(BESIDE_SLEEPERS, who.label, drained.rate)
            figures.add("CPU of postgres, ms a job", who.label, drained.postgres)
        for each, then, target in zip(stages, before, ("under 10", ""), strict=True):
            grown = max(b - a for a, b in zip(then, each.memory_of_each(), strict=True))
            figures.add("A worker's growth, MiB", each.contender.label, grown, target)
        asleep = stage.sql("SELECT count(*) FROM onceproof.operations WHERE waits_for <> ''")
        if asleep != options.large:
            raise SystemExit(f"Only {asleep} of {options.large} workflows are asleep.")
        with stage.turn():
            stage.drive("wake_last")
    figures.add_ratios(BESIDE_SLEEPERS, many.label, none.label, "about 1")


def replay(postgres, figures, options):
    """A replay's time for each finished step, in workflows of three lengths."""
    longest = max(options.longest, 50)
    lengths = (longest // 50, longest // 5, longest)
    labels = [f"{length:,} steps" for length in lengths]
    with Stage(postgres, WORKFLOWS.but(workers=1, lengths=(0, *lengths))) as stage:
        stage.warm_up(20)
        _, *times = stage.drive("start_long", 1)
        for label, length, time in zip(labels, lengths, times, strict=True):
            figures.add("First run, ms a step", label, time / length)
        for _ in range(options.rounds):
            waking, *times = stage.drive("replay_long", 5)  # the first has nothing to replay
            for label, length, time in zip(labels, lengths, times, strict=True):
                figures.add("Signal to the end of the replay, ms", label, time)
                figures.add(REPLAY, label, (time - waking) / length)
    # The shortest replay takes less than the waking varies, so it makes no steady ratio.
    figures.add_ratios(REPLAY, labels[2], labels[1], "about 1")
