"""What is measured of flow control: the breaker and rates."""

import time
from bisect import bisect_left

from .contenders import FLOW
from .stage import Stage
from .turns import wait

OUTAGE = 600
WINDOWS = 10
COST = "CPU of postgres under a rate, ms a job"
FEW, MANY = "few waiting", "many waiting"

_UNKNOWN = "SELECT count(*) FROM onceproof.operations WHERE state = 'outcome_unknown'"
_UNDER_WAY = "SELECT count(*) FROM onceproof.operations WHERE state IN ('pending', 'running')"
_UNSORTED = "SELECT count(*) FROM onceproof.outbox WHERE state = 'due' AND gate IS NULL"
_PROBES = "SELECT coalesce(max(probes), 0) FROM onceproof.gates"
_SKIP_TO_THE_PROBE = """
    WITH waiting AS (
        SELECT name, probe_at - now() AS rest FROM onceproof.gates
        WHERE tripped_at IS NOT NULL AND probe_at > now() FOR UPDATE
    ), skipped AS (
        UPDATE onceproof.gates g SET probe_at = now(), look_at = now(), revision = revision + 1
        FROM waiting WHERE g.name = waiting.name RETURNING rest, pg_notify('onceproof', '')
    )
    SELECT coalesce(extract(epoch FROM sum(rest))::float8, 0) FROM skipped
"""


def outage(postgres, figures, options):
    """A provider is down for ten minutes, under a backlog of at_most_once jobs."""
    with Stage(postgres, FLOW) as stage:
        stage.warm_up(20)
        stage.redis.set("down", 1)
        stage.drive("payments", options.backlog)
        wait(lambda: stage.redis.exists("failures"))
        back_at = float(stage.redis.lindex("failures", 0)) + OUTAGE
        while time.time() < back_at and stage.sql(_UNDER_WAY):
            time.sleep(0.2)
            back_at -= stage.sql(_SKIP_TO_THE_PROBE)
        stage.redis.delete("down")
        while not stage.redis.exists("effects") and stage.sql(_UNDER_WAY):
            time.sleep(0.2)
            stage.sql(_SKIP_TO_THE_PROBE)
        wait(lambda: not stage.sql(_UNDER_WAY), every=0.5)
        unknown, who = stage.sql(_UNKNOWN), f"{options.backlog:,} jobs"
        applied = [number for number, _ in stage.ledger()]
        figures.add("Outage: unknown", who, unknown, "at most 50")
        figures.add("Outage: probes", who, stage.sql(_PROBES))
        figures.add("Outage: applied twice", who, len(applied) - len(set(applied)), "0")
        missing = options.backlog - unknown - len(set(applied))
        figures.add("Outage: neither applied nor unknown", who, missing, "0")


def bad_jobs(postgres, figures, options):
    """Good jobs behind as many that always fail, in real time."""
    each = options.backlog // 5
    with Stage(postgres, FLOW) as stage:
        stage.warm_up(20)
        stage.drive("bad_then_good", 2 * each)
        last_good = max(at for _, at in stage.effects(each))
        failures = [float(at) for at in stage.redis.lrange("failures", 0, -1)]
        who = f"{each:,} bad, {each:,} good"
        figures.add("Bad jobs: seconds until all good ones ran", who, last_good - min(failures))
        figures.add("Bad jobs: tried until then", who, sum(at < last_good for at in failures))


def rates(postgres, figures, options):
    """The fullest second under a backlog, and how much of the rate is used, by the ledger."""
    for most in (10, 200):
        rate = f"{most}/s"
        with Stage(postgres, FLOW.but(rate=rate)) as stage:
            stage.warm_up(100)
            stage.drive("calls", count := most * (WINDOWS + 2))
            done, before = stage.redis.llen("effects"), _cpu_seconds(stage)
            times = sorted(at for _, at in stage.effects(count))
            spent = (_cpu_seconds(stage) - before) / max(count - done, 1)
        figures.add("Rate: CPU of workers and postgres, ms a job", rate, 1000 * spent)
        fullest = max(bisect_left(times, at + 1) - place for place, at in enumerate(times))
        figures.add("Rate: most in any second", rate, fullest, f"at most {most}")
        # From each start of the second period to its like in the last, so that no burst counts.
        spans = [times[place + most * WINDOWS] - times[place] for place in range(most, 2 * most)]
        figures.add("Rate: used, %", rate, 100 * WINDOWS * most / sum(spans), "at least 95")


def long_line(postgres, figures, options):
    """With many waiting under one rate key: another key's delay, and the cost of a job."""
    with Stage(postgres, FLOW.but(rate="100/s")) as stage:
        stage.warm_up(100)
        for who, count in ((FEW, 1500), (MANY, options.large + 2000)):
            stage.drive("calls", count)
            started = time.monotonic()
            wait(lambda: not stage.sql(_UNSORTED), every=0.2)
            figures.add("Line: seconds until all are held", who, time.monotonic() - started)
            if who == MANY:  # before autovacuum may have told the planner of them, and after
                before = stage.drive("most_rows_read")
                stage.sql("VACUUM ANALYZE")
                for name, rows in stage.drive("most_rows_read").items():
                    most = max(rows, before[name])
                    figures.add("Line: most rows in a scan", name, most, "under 1,000")
                stage.administer("CHECKPOINT")
            figures.add(COST, who, _cost(stage, 500))
            figures.add("Line: another key's longest delay, s", who, _delay(stage), "under 1")
    figures.add_ratios(COST, MANY, FEW, "about 1")


def _cpu_seconds(stage):
    return stage.cpu_seconds() + stage.postgres_seconds()


def _cost(stage, jobs):
    applied, spent = stage.redis.llen("effects"), stage.postgres_seconds()
    wait(lambda: stage.redis.llen("effects") >= applied + jobs, every=0.05)
    return 1000 * (stage.postgres_seconds() - spent) / (stage.redis.llen("effects") - applied)


def _delay(stage):
    sent = stage.drive("calls_of_others", 20)
    wait(lambda: sent.keys() <= dict(stage.ledger()).keys(), every=0.2)
    return max(at - sent[number] for number, at in stage.ledger() if number in sent)
