"""What the gates hold back and why, as `status`, `doctor`, the tab and the metrics show it."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import partial

from ...models.admin import lines, search
from ...models.flow import gates
from ...models.flow.gates import Gate
from ...models.postgres.statement import Executor
from ..base.masking import masked
from ..base.phrases import When
from ..base.text import storable
from ..definitions.rates import Rate
from ..errors import NotFound, StaleDecision

_RATE_KEYS_LISTED = 20
RESTORE_WARNING = (
    "Postgres has gone back in time, so operations that it has as pending may have been applied "
    "already. Resuming runs each of them again. First ask the provider which were applied, and "
    "resolve those as applied."
)


class Reason(StrEnum):
    """The gravest first."""

    RESTORE = "restore"
    PAUSED = "paused"
    BREAKER = "breaker"
    THROTTLED = "throttled"
    RATE = "rate"


OF_TASKS = (Reason.RESTORE, Reason.PAUSED, Reason.BREAKER)


@dataclass(frozen=True, kw_only=True)
class Hold:
    reason: Reason
    name: str  # of a task, or a rate key
    waiting: int
    is_exact: bool  # or else at least as many wait
    since: datetime | None = None
    by: str | None = None
    failures: int | None = None
    until: datetime | None = None  # the next probe, or the end of throttling
    rate: str | None = None

    @property
    def amount(self) -> str:
        return f"{self.waiting:,}" if self.is_exact else f"at least {self.waiting:,}"

    @property
    def mark(self) -> str:
        """Tells it from a later hold of the same task."""
        return f"{self.reason}@{self.since and self.since.timestamp()}"

    def why(self, when: When) -> str:
        since, until = self.since and when(self.since), self.until and when(self.until)
        if self.reason is Reason.RESTORE:
            return (
                f"Postgres went back in time before {since}. "
                "What was recorded until then may have been applied already."
            )
        if self.reason is Reason.PAUSED:
            return f"Paused by {self.by} at {since}."
        if self.reason is Reason.BREAKER:
            probe = f"The next probe is at {until}." if until else "The next to come is a probe."
            return (
                f"Its breaker has held it since {since}, with {self.failures:,} ambiguous "
                f"endings in a row. {probe}"
            )
        if self.reason is Reason.THROTTLED:
            return f"The provider has throttled it until {until}."
        return f"Its rate is {self.rate}." if self.rate else "Its throttling has just ended."


@dataclass(frozen=True, kw_only=True)
class Holds:
    tasks: list[Hold]  # all
    rate_keys: list[Hold]  # a few of those whose next turn is furthest away
    key_counts: dict[Reason, int]
    are_all_keys_counted: bool

    @property
    def unlisted_keys(self) -> str | None:
        if (more := sum(self.key_counts.values()) - len(self.rate_keys)) <= 0:
            return None
        least = "" if self.are_all_keys_counted else "at least "
        return f"and {least}{more:,} more rate {'key' if more == 1 else 'keys'}"


def find(executor: Executor) -> Holds:
    found = _holds(executor, gates.in_force(executor, _RATE_KEYS_LISTED))
    throttled, with_a_line, is_all = lines.rate_keys(executor)
    return Holds(
        tasks=[it for it in found if it.reason in OF_TASKS],
        rate_keys=[it for it in found if it.reason not in OF_TASKS],
        key_counts={Reason.THROTTLED: throttled, Reason.RATE: with_a_line},
        are_all_keys_counted=is_all,
    )


def of_task(executor: Executor, task: str) -> list[Hold]:
    found = gates.read(executor, [gates.RESTORE + task, gates.TASK + task]).values()
    return _holds(executor, [gate for gate in found if gate.is_closed])


def refuse_unseen(holds: Sequence[Hold], marks: Collection[str]) -> None:
    """Resuming ends every hold of a task, so it must not end one that its person has not seen."""
    for it in holds:
        if it.reason is not Reason.BREAKER and it.mark not in marks:
            what = "held after a restore" if it.reason is Reason.RESTORE else f"paused by {it.by}"
            raise StaleDecision(
                f"{it.name} has been {what} since you looked. Look again, then decide."
            )


def guarded_name(executor: Executor, task: object, ours: Mapping[str, str]) -> str:
    """`ours` has this process's guarded tasks, by each name that they answer to."""
    name = storable(str(getattr(task, "name", task)))
    if name in ours:
        return ours[name]
    stored = search.task_names(executor)  # this process may lack the task's code
    if name in stored or gates.read(executor, [gates.TASK + name, gates.RESTORE + name]):
        return name
    nearest = difflib.get_close_matches(name, [*ours, *stored], n=1, cutoff=0.3)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise NotFound(f"No guarded task has the name {name[:255]!r}.{hint}")


def _holds(executor: Executor, found: Sequence[Gate]) -> list[Hold]:
    lengths = lines.lengths(executor, [gate.name for gate in found])
    of_tasks = [gate for gate in found if not gate.name.startswith(gates.RATE)]
    pending, is_all = lines.pending(executor) if of_tasks else ({}, True)
    holds = [_of_rate_key(it, lengths[it.name]) for it in found if it.name.startswith(gates.RATE)]
    for gate in of_tasks:
        waiting = max(pending.get(gate.name, 0), 0 if is_all else lengths[gate.name])
        holds.append(_of_task(gate, waiting, is_exact=is_all))
    return sorted(
        (it for it in holds if it.waiting or it.reason is not Reason.RATE),
        key=lambda it: (list(Reason).index(it.reason), -it.waiting, it.name),
    )


def _of_task(gate: Gate, waiting: int, *, is_exact: bool) -> Hold:
    """A paused task sends no probe, so its pause is all that there is to tell."""
    task = gate.name.partition(":")[2]
    hold = partial(Hold, name=task, waiting=waiting, is_exact=is_exact)
    if gate.name.startswith(gates.RESTORE):
        return hold(reason=Reason.RESTORE, since=gate.paused_at)
    if gate.paused_at:
        return hold(reason=Reason.PAUSED, since=gate.paused_at, by=masked(gate.paused_by))
    probe_at = gate.probe_at if gate.probe_at and gate.probe_at > gate.now else None
    return hold(
        reason=Reason.BREAKER, since=gate.tripped_at, failures=gate.failures, until=probe_at
    )


def _of_rate_key(gate: Gate, waiting: int) -> Hold:
    return Hold(
        reason=Reason.THROTTLED if gate.is_throttled else Reason.RATE,
        name=gate.name.removeprefix(gates.RATE),
        waiting=waiting,
        is_exact=waiting < lines.LONGEST_COUNTED,
        until=gate.throttled_until if gate.is_throttled else None,
        rate=str(Rate(gate.most, gate.period)) if gate.most and gate.period else None,
    )
