"""Crashes a task at every point that it passes, and counts its effects each time."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

from ...jobs.definitions.policy import Effect
from ...jobs.errors import InvalidCall
from ...jobs.snapshots import Operation
from ...models import outlines, waits
from ...models.states import State
from ..task import OnceTask, definition_of
from .death import Executioner, Point
from .isolation import current_worker
from .worker import InlineWorker

_THE_EFFECT = "the effect"
_ADVICE = {
    Effect.AT_MOST_ONCE: (
        "An at_most_once body runs again only after NotApplied or a type in not_applied_on. "
        "Check that the body and its reconcile say that only when nothing was applied."
    ),
    Effect.IDEMPOTENT: (
        'effect="idempotent" promises that a repeat is dropped, and this one was not. Give the '
        'provider current_operation().idempotency_key, or declare effect="at_most_once".'
    ),
    Effect.TRANSACTIONAL: (
        'effect="transactional" promises that every write rolls back with the attempt, and this '
        "one did not. Write through current_operation().session, and enqueue whatever leaves "
        "the database as an operation of its own."
    ),
    Effect.STEPS: (
        'effect="steps" promises that every effect is inside op.step(), and that each step '
        "declares its own effect truly. One of the two does not hold."
    ),
}


class _Trial(NamedTuple):
    operation: Operation
    effects: dict[str, int]
    executioner: Executioner
    steps: int  # that succeeded, with undos


def assert_crash_safe(
    call: Callable[[int], Any],
    count: Callable[[], int | Mapping[str, int]],
    *,
    inside: Iterable[Callable[..., Any] | ModuleType] = (),
    signals: Mapping[str, Any] | None = None,
) -> dict[str, State]:
    """Fails if a crash anywhere repeats an effect, or lets the task succeed without it.

    `call(n)` gives a signature with a new key for each number. `count()` says how often the effect
    has happened in all, or each of several by name. The task is crashed around the guard's writes
    and before each line of its body, and of the functions and modules in `inside`.
    A workflow is sent the `signals`, and may end `aborted`, so that its undos are crashed too.
    Returns the state that each crash led to.
    """
    __tracebackhide__ = True
    if isinstance(call, Mapping) or not callable(call) or not callable(count):
        raise InvalidCall(
            "assert_crash_safe takes two functions, such as "
            "`lambda n: charge.s(n, 1200)` and `lambda: len(payments.charges)`."
        )
    trials = _Trials(current_worker(), call, count, list(inside), signals or {})
    clean = trials.run(None)
    _check_clean_run(clean)
    trials.check_signals(clean.operation.key)
    states, faults = {}, []
    for point in clean.executioner.passed:
        trial = trials.run(point)
        if trial.executioner.has_struck:
            states[str(point)] = trial.operation.state
            faults += [f"  a crash {point}: {fault}" for fault in _faults(trial, clean)]
    if faults:
        advice = _ADVICE[definition_of(trials.task).policy.effect]
        raise AssertionError("\n".join([f"{trials.task.name} is not crash-safe:", *faults, advice]))
    return states


class _Trials:
    def __init__(
        self,
        worker: InlineWorker,
        call: Callable[[int], Any],
        count: Callable[[], int | Mapping[str, int]],
        inside: list[Any],
        signals: Mapping[str, Any],
    ) -> None:
        self.task: Any = None
        self._worker = worker
        self._runtime = worker.runtime
        self._call = call
        self._count = count
        self._signals = signals
        self._numbers = itertools.count(1)
        modules = [place for place in inside if isinstance(place, ModuleType)]
        self._files = {module.__file__ for module in modules}
        self._code = {code for place in inside if place not in modules for code in _code_of(place)}

    def run(self, fatal: Point | None) -> _Trial:
        signature = self._call(next(self._numbers))
        self._worker.drain()  # whatever the set-up sent is not this trial's
        before = self._counts()
        key = self._enqueue(signature)
        for name, data in self._signals.items():
            self._runtime.operations.signal(key, name, data)
        executioner = Executioner(self._worker.runtime, key, fatal, self._is_watched)
        with executioner.watching(), patch.object(self._worker, "revive", executioner.revive):
            self._worker.drain()
            review = self._runtime.reviews.get(key)
            if review and review.state == "open":
                self._runtime.reviews.approve(key, review.version, by="assert_crash_safe")
                self._worker.drain()
        effects = self._counts()
        effects.subtract(before)
        operation = self._runtime.operations.get(key)
        assert operation is not None
        steps = (outline.record for outline in outlines.steps(self._runtime.database, key))
        done = sum(step.state is State.SUCCEEDED for step in steps)
        return _Trial(operation, dict(effects), executioner, done)

    def check_signals(self, key: str) -> None:
        """With a misspelt one, only the path of the time-out would be tested."""
        __tracebackhide__ = True
        if unused := [it.name for it in waits.of(self._runtime.database, key) if not it.begun_at]:
            raise AssertionError(f"With no crash at all, {key!r} never waited for {unused[0]!r}.")

    def _enqueue(self, signature: Any) -> str:
        operation = self._runtime.enqueue(signature)
        if not operation.created:
            raise InvalidCall(
                f"The key {operation.key!r} is in use already. Each crash needs an operation of "
                "its own, so put the number that `call` is given into the key's arguments."
            )
        self.task = self._runtime.app.tasks.get(operation.task)
        if isinstance(self.task, OnceTask):
            self._code.update(_code_of(type(self.task).run))
        return operation.key

    def _is_watched(self, code: CodeType) -> bool:
        return code in self._code or code.co_filename in self._files

    def _counts(self) -> Counter[str]:
        counted = self._count()
        counts = dict(counted) if isinstance(counted, Mapping) else {_THE_EFFECT: counted}
        if not all(type(number) is int for number in counts.values()):
            raise InvalidCall(
                f"`count` must return a whole number, or a dict of them; not {counted!r}."
            )
        return Counter(counts)


def _check_clean_run(trial: _Trial) -> None:
    """If the count cannot see the effect, no later check could fail."""
    __tracebackhide__ = True
    operation = trial.operation
    if operation.state not in (State.SUCCEEDED, State.ABORTED):
        raise AssertionError(
            f"With no crash at all, {operation.key!r} ended {operation.state} ({operation.error}). "
            "Make the task succeed first."
        )
    for name, times in (trial.effects or {_THE_EFFECT: 0}).items():
        # A workflow takes one of several paths, and so leaves some of its effects out.
        if times != 1 and not (times == 0 and trial.steps and any(trial.effects.values())):
            raise AssertionError(
                f"With no crash at all, {name} of {operation.key!r} happened {times} times by "
                "`count`. It must go up by exactly 1; return a dict to count several effects."
            )


def _faults(trial: _Trial, clean: _Trial) -> Iterator[str]:
    state = trial.operation.state
    # A crash that spends the last retry aborts a workflow sooner, with fewer steps to its name.
    went_the_same_way = state is clean.operation.state and (
        state is State.SUCCEEDED or trial.steps == clean.steps
    )
    for name in dict.fromkeys([*clean.effects, *trial.effects]):
        times, usual = trial.effects.get(name, 0), clean.effects.get(name)
        if times > 1:
            yield f"{name} happened {times} times"
        elif went_the_same_way and usual is not None and times != usual:
            ended = "succeeded" if state is State.SUCCEEDED else "was undone"
            yield f"the operation {ended}, and {name} {'happened' if times else 'never happened'}"


def _code_of(function: Any) -> Iterator[CodeType]:
    """Its own code, and that of the functions that are written inside it."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code is None:
        raise InvalidCall(f"`inside` takes Python functions and modules, not {function!r}.")
    waiting = [code]
    while waiting:
        yield (code := waiting.pop())
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
