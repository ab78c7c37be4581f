"""A pipeline's definition, and the ones that this process knows."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...config.pipeline_file import PIPELINE_NAME, CommandPipeline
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

    def proof_for(self, todo: Todo) -> Proof:
        return replace(self.proof, must_pass=todo.must_pass, may_break=todo.may_break)

    def work_steps(self, todo: Todo) -> list[str]:
        """The chord's members, and the verifier."""
        baseline = [Role.BASELINE.value] if Tree.BASELINE in self.proof_for(todo).trees else []
        return [*self.runner.workers, *baseline, Role.VERIFIER.value]


class Registry:
    """Python pipelines as they are defined, and the file's when they are first needed."""

    def __init__(self, read_file: Callable[[], Mapping[str, Pipeline]]) -> None:
        self._read_file = read_file
        self.in_code: dict[str, Pipeline] = {}

    def add(self, pipeline: Pipeline) -> None:
        if pipeline.name in self.in_code:
            raise SetupError(f"The pipeline {pipeline.name!r} is defined twice. Rename one.")
        self.in_code[pipeline.name] = pipeline

    def get(self, name: str) -> Pipeline | None:
        return self.all().get(name)

    def all(self) -> dict[str, Pipeline]:
        if twice := self.in_code.keys() & self._in_file.keys():
            raise SetupError(
                f"The pipeline {min(twice)!r} is defined in Python and in the pipeline file. "
                "Rename one."
            )
        return {**self._in_file, **self.in_code}

    @cached_property
    def _in_file(self) -> Mapping[str, Pipeline]:
        return self._read_file()


def of_commands(name: str, spec: CommandPipeline, runner: Runner) -> Pipeline:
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
        max_runs=spec.max_runs,
        queue=spec.queue,
        review_timeout=spec.review_timeout,
        # Commands have their own time-out, which a limit meant for the app's tasks must not cut.
        time_limit=min(_most_commands(spec) * spec.timeout + _TIME_FOR_GIT, _LONGEST_STEP),
    )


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
