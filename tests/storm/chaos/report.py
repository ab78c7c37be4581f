"""A storm's outcome, as text."""

from collections import Counter
from dataclasses import dataclass

from storm.chaos.facts import Facts
from storm.chaos.judge import judge
from storm.workflows import TIMED_OUT

_EXAMPLES = 5


@dataclass
class Outcome:
    facts: Facts
    faults: Counter
    remarks: list[str]

    def __post_init__(self):
        self.breaches = judge(self.facts)

    @property
    def promises_held(self):
        return not any(self.breaches.values())

    def __str__(self):
        facts = self.facts
        records = [facts.records[job.key] for job in facts.jobs if job.key in facts.records]
        todos = [facts.todo_records[t.key] for t in facts.todos if t.key in facts.todo_records]
        landings = Counter(facts.todo_records[todo.key].state for todo in facts.landings)
        unknown = [record.key for record in records if record.state == "outcome_unknown"]
        errbacks = sum("/errback" in name for name in facts.effects)
        undos = sum(name.endswith("#undo") for name in facts.effects)
        signals = sum(map(len, facts.signals.values()))
        time_outs = sum(TIMED_OUT in heard for heard in facts.heard.values())
        runs = sum(map(len, facts.served.values()))
        lines = [
            f"{len(facts.jobs):,} operations: {_tally(Counter(r.state for r in records))}",
            f"{len(facts.flows):,} flows: {_tally(Counter(flow.shape for flow in facts.flows))}",
            f"{len(facts.followings):,} followers ran, and {errbacks:,} errbacks",
            f"{undos:,} undos, {signals:,} signals, and {time_outs:,} waits that timed out",
            f"{len(facts.todos):,} todos: {_tally(Counter(todo.state for todo in todos))}",
            f"{len(facts.landings):,} todos that land: {_tally(landings)}",
            f"{self.faults.total():,} faults: {_tally(self.faults)}",
            f"{len(facts.holds):,} holds: {_tally(Counter(reason for _, reason in facts.holds))}",
            f"{len(facts.subject_callers):,} debounced calls, and {runs:,} starts for them",
            *self.remarks,
            "",
            f"{'attempts cut off':28}{facts.cut_off.total():7,}",
            f"{'unknown':28}{len(unknown):7,}",
        ]
        for promise, breaches in self.breaches.items():
            lines.append(f"{promise:28}{len(breaches):7,}")
            lines += [f"    {breach}" for breach in breaches[:_EXAMPLES]]
        verdict = "Every promise held." if self.promises_held else "A promise was broken."
        return "\n".join([*lines, "", verdict])


def _tally(counts):
    return ", ".join(f"{number:,} {name}" for name, number in counts.most_common())
