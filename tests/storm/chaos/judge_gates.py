"""The judge's part for flow control. Pure."""

from collections import defaultdict

from storm.chaos.kinds import KINDS
from storm.flow_control import out_of_order, too_fast


def of_gates(facts):
    for check in (_rates, _order, _subjects, _pauses, _declines):
        yield from check(facts)
    for task, reason in facts.holds:
        if reason == "restore":
            yield "held for no restore", task


def _rates(facts):
    """A start lies between its delivery's beginning and its body's, however long a freeze is."""
    jobs, times = {job.key: job for job in facts.jobs}, defaultdict(list)
    for start in facts.starts:
        if (job := jobs.get(start.key)) and (rate := KINDS[job.task].rate):
            times[job.concurrency_key, rate].append((start.delivered_at, start.at))
    for (rate_key, rate), its in times.items():
        for account in too_fast(its, rate, 1.0):
            yield "over a rate", f"{rate_key}: {account}"


def _order(facts):
    lines = defaultdict(list)
    for job in facts.jobs:
        if KINDS[job.task].is_ordered and job.key in facts.turn_of:
            lines[job.concurrency_key].append(job.key)
    for name, keys in lines.items():
        for account in out_of_order(map(keys.index, sorted(keys, key=facts.turn_of.get))):
            yield "out of order", f"{name}: {account}"


def _subjects(facts):
    """Runs that overlap are found with the seats. One that was cut off may wake at any time."""
    for subject, last in facts.last_calls.items():
        served = facts.served.get(subject, [])
        if last not in served:
            yield "lost", f"the last call for {subject} was not served"
        if not facts.cut_off[subject]:
            for account in out_of_order(served):
                yield "out of order", f"{subject}: {account}"
    for task_id, (subject, version) in facts.subject_callers.items():
        if (got := facts.got.get(task_id)) is None:
            yield "unanswered", f"get() of call {version} for {subject} waits"
        elif got[0] != "SUCCESS" or got[1] < version:
            yield "untrue", f"get() of call {version} for {subject} gives {got}"


def _pauses(facts):
    """A delivery that began before the pause may have had its claim by then."""
    for task, since, until in facts.pauses:
        for start in facts.starts:
            if start.key.startswith(f"{task}:") and since < start.delivered_at <= start.at < until:
                yield "started while paused", start.key


def _declines(facts):
    for job in facts.jobs:
        record = facts.records.get(job.key)
        was_declined = record and job.mishap == "key_declined"
        if was_declined and (record.state != "failed" or facts.effects[job.key]):
            yield "untrue", f"{job.key} was declined, and is {record.state}"
