"""A pipeline's definition, and the ones that this process knows."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...config.pipeline_file import PIPELINE_NAME, CommandPipeline, ProofKind
from ..base.redaction import redact
from ..definitions.options import is_duration, runs_later
from ..definitions.parameters import signature_of
from ..definitions.policy import Effect
from ..errors import SetupError
from .evidence import Role, Tree
from .judge.proofs import Proof
from .python_runner import Planner, PythonRunner, Verifier, Worker
from .runner import Runner
from .values import Check, Run, Todo

Rule = Callable[[Run], Check]

_MOST_RUNS = 100
_MOST_WORKERS = 1000
_TIME_FOR_GIT = 3600
# The four trees, and those on which hidden tests run, witnesses are confirmed and code is spoilt.
_MOST_CHECKOUTS = 32
# A pool's timer takes no more.
_LONGEST_STEP = 2**31 - 3600
# The keys that decide a baseline's results, and those that decide a verdict.
_SET_UP = {"setup", "verifier", "repeat", "sandbox", "env"}
_DEFINITION = {*_SET_UP, "gates", "proof", "tests", "protect"}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    name: str
    runner: Runner
    proof: Proof
    rules: Sequence[Rule] = ()
    # The effect of Python workers. Commands have none outside their worktree.
    effect: Effect | None = None
    max_runs: int = 1
    queue: str | None = None
    review_timeout: float | None = None
    time_limit: float | None = None
    # For subscribers to its events, such as one that opens a pull request.
    repo: str | None = None
    base: str | None = None
    max_active: int | None = None
    lands: bool = False
    # A digest of what decides a verdict, and when its file was written, by this host's clock.
    definition: str = ""
    edited_at: float = 0.0
    # A digest of what decides a baseline. None if each todo needs its own.
    set_up: str | None = None

    @property
    def takes_turns(self) -> bool:
        return self.proof.in_repository

    @property
    def is_fenced(self) -> bool:
        """Whether a worker of the first release, with the file as it once was, would do harm."""
        return bool(self.lands or self.max_active or self.proof.gates)

    def proof_for(self, todo: Todo) -> Proof:
        return replace(
            self.proof,
            kind=ProofKind(todo.proof or self.proof.kind),
            must_pass=todo.must_pass,
            may_break=todo.may_break,
            hidden_tests=todo.hidden_tests,
            rejudged_by=todo.rejudged_by,
        )

    def work_steps(self, todo: Todo) -> list[str]:
        """The chord's members, and the verifier."""
        baseline = [Role.BASELINE.value] if Tree.BASELINE in self.proof_for(todo).trees else []
        return [*self.runner.workers, *baseline, Role.VERIFIER.value]


def of_commands(name: str, spec: CommandPipeline, runner: Runner, edited_at: float = 0) -> Pipeline:
    reads_the_todo = any("{task_file}" in word for word in spec.verifier)
    return Pipeline(
        name=name,
        runner=runner,
        proof=Proof(
            spec.proof,
            in_repository=True,
            protect=spec.protect,
            repeat=spec.repeat,
            gates=tuple(spec.gates),
            sandboxed=spec.sandbox is not False,
        ),
        repo=redact(spec.repo),
        base=spec.base,
        max_active=spec.max_active,
        lands=spec.land,
        definition=_digest(spec, _DEFINITION),
        edited_at=edited_at,
        set_up=None if reads_the_todo else f"{redact(spec.repo)} {_digest(spec, _SET_UP)}",
        max_runs=spec.max_runs,
        queue=spec.queue,
        review_timeout=spec.review_timeout,
        # Commands have their own time-out, which a limit meant for the app's tasks must not cut.
        time_limit=min(_most_commands(spec) * spec.timeout + _TIME_FOR_GIT, _LONGEST_STEP),
    )


def _digest(spec: CommandPipeline, keys: set[str]) -> str:
    return hashlib.sha256(spec.model_dump_json(include=keys).encode()).hexdigest()[:32]


def _most_commands(spec: CommandPipeline) -> int:
    """How many one step may run: each trial and each gate can have a checkout of its own."""
    trials = _MOST_CHECKOUTS * (len(spec.setup) + spec.repeat)
    return trials + len(spec.gates) * (len(spec.setup) + 1)


def of_functions(
    name: str,
    *,
    workers: Sequence[Worker],
    verifier: Verifier,
    planner: Planner | None,
    rules: Sequence[Rule],
    effect: str,
    max_runs: int,
    queue: str | None,
    review_timeout: float | None,
    timeout: float | None,
) -> Pipeline:
    def demand(holds: object, option: str, what: str) -> None:
        if not holds:
            raise SetupError(f"The pipeline {name!r}: {option} must be {what}.")

    is_name = isinstance(name, str) and PIPELINE_NAME.fullmatch(name)
    demand(is_name, "its name", "1 to 100 letters, digits, '_', '-' or '.'")
    demand(
        _all_take(workers, 1) and 1 <= len(workers) <= _MOST_WORKERS,
        "workers",
        f"a list of 1 to {_MOST_WORKERS} ordinary functions that take (assignment)",
    )
    demand(_takes(verifier, 2), "verifier", "an ordinary function that takes (assignment, work)")
    demand(planner is None or _takes(planner, 1), "planner", "a function that takes (assignment)")
    demand(_all_take(rules, 1), "rules", "a list of ordinary functions that take (run)")
    demand(effect in list(Effect), "effect", f"one of {', '.join(Effect)}")
    is_count = type(max_runs) is int and 1 <= max_runs <= _MOST_RUNS
    demand(is_count, "max_runs", f"a whole number from 1 to {_MOST_RUNS}")
    demand(queue is None or (isinstance(queue, str) and queue), "queue", "a queue's name")
    for option, seconds in (("review_timeout", review_timeout), ("timeout", timeout)):
        demand(seconds is None or (is_duration(seconds) and seconds), option, "seconds, above 0")
    demand(planner or review_timeout is None, "review_timeout", "left out, as there is no planner")
    return Pipeline(
        name=name,
        runner=PythonRunner(workers, verifier, planner),
        proof=Proof(),
        rules=tuple(rules),
        effect=Effect(effect),
        max_runs=max_runs,
        queue=queue,
        review_timeout=review_timeout,
        time_limit=timeout,
    )


def _all_take(functions: object, count: int) -> bool:
    return isinstance(functions, list | tuple) and all(_takes(each, count) for each in functions)


def _takes(function: Any, count: int) -> bool:
    # A verifier may yield its checks.
    yields_checks = count == 2 and inspect.isgeneratorfunction(function)
    if not callable(function) or (runs_later(function) and not yields_checks):
        return False
    try:
        signature_of(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True
