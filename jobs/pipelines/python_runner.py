"""Runs a pipeline whose steps are Python functions."""

import hashlib
import json
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic_core import to_json

from ..base.redacted_errors import redacted_error
from ..base.redaction import Redactor
from .evidence import Findings, Outcome, Recorded, Result, Role, Tree, Trial
from .judge.placeholders import holds_substance, is_marker, is_placeholder
from .processes.printing import redacted_printing
from .reports.naming import bounded_detail, bounded_id
from .runner import CannotStart, Order
from .values import Assignment, Check, Work

Planner = Callable[[Assignment], str]
Worker = Callable[[Assignment], Work]
Verifier = Callable[[Assignment, list[Work]], Iterable[Check]]

LARGEST_WORK = 1024 * 1024
_LARGEST_PLACEHOLDER = 4096


class Malformed(Exception):
    """A function returned something that cannot be recorded. The message follows its name."""


class PythonRunner:
    """A worker's exception is left to the guard, which alone knows what it means for the effect."""

    def __init__(
        self, workers: Sequence[Worker], verifier: Verifier, planner: Planner | None
    ) -> None:
        self._workers = dict(zip(_step_names(workers), workers, strict=True))
        self._verifier, self._planner = verifier, planner

    @property
    def workers(self) -> Sequence[str]:
        return list(self._workers)

    @property
    def has_planner(self) -> bool:
        return self._planner is not None

    def redactor(self) -> Redactor:
        return Redactor()

    def prepare(self, order: Order) -> Findings:
        todo = order.assignment.todo
        if todo.hidden_tests or todo.base or todo.proof:
            raise CannotStart("only a pipeline of commands takes hidden_tests, base or proof")
        return Findings(exit_status=0)

    def land(self, order: Order) -> Findings:
        return Findings(problem="has no base to land on in a Python pipeline")

    def baseline(self, order: Order) -> Findings:
        return Findings(problem="has no base to run on in a Python pipeline")

    def plan(self, order: Order) -> Findings:
        with redacted_printing(self.redactor()):
            plan: object = self._planner(order.assignment) if self._planner else None
        if not isinstance(plan, str):
            return Findings(exit_status=0, problem=f"returned {_kind(plan)}, not the plan's text")
        if len(plan) > LARGEST_WORK:
            return Findings(exit_status=0, problem=f"wrote more than {LARGEST_WORK:,} characters")
        return Findings(exit_status=0, plan=plan)

    def work(self, order: Order, step: str) -> Findings:
        with redacted_printing(self.redactor()):
            work: object = self._workers[step](order.assignment)
        try:
            return _record(work)
        except Malformed as error:
            return Findings(exit_status=0, problem=str(error))

    def verify(self, order: Order, work: Sequence[Recorded]) -> Findings:
        recorded = {path: digest for each in work for path, digest in each.files.items()}
        before = {path: _digest(path) for path in recorded}
        if before != recorded:
            return Findings(exit_status=0, files=before)
        claims = [Work(each.summary, each.data, list(map(Path, each.files))) for each in work]
        try:
            with redacted_printing(self.redactor()):
                results = _results(self._verifier(order.assignment, claims))
        except Malformed as error:
            return Findings(exit_status=0, problem=str(error))
        return Findings(
            exit_status=0,
            files={path: _digest(path) for path in recorded},
            trials=(Trial(Tree.HEAD, 0, results),),
        )


def raised(error: BaseException) -> Findings:
    """The findings of a step whose function raised."""
    error = redacted_error(error)  # before anything is cut short
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Findings(
        exit_status=1,
        problem=f"raised {bounded_detail(summary)}",
        output="".join(map(bounded_detail, traceback.format_exception(error, limit=-50))),
    )


def checked(check: object) -> Check:
    """`check` with a plain boolean, so that no truthy "false" or object can pass."""
    if not isinstance(check, Check):
        raise Malformed(f"returned {_kind(check)} in place of a Check")
    if not isinstance(check.name, str) or not check.name.strip():
        raise Malformed("returned a Check without a name")
    # NumPy's comparisons give a boolean type of its own.
    if type(check.passed).__name__ not in ("bool", "bool_"):
        raise Malformed(
            f"returned the Check {check.name[:100]!r}, whose `passed` is {_kind(check.passed)} "
            "and not True or False"
        )
    detail = bounded_detail(str(check.detail or ""))
    return Check(bounded_id(check.name), bool(check.passed), detail)


def _step_names(workers: Sequence[Worker]) -> list[str]:
    if len(workers) == 1:
        return [str(Role.WORKER)]
    seen: Counter[str] = Counter()
    steps = []
    for worker in workers:
        name = getattr(worker, "__name__", type(worker).__name__).strip("<>")[:80]
        seen[name] += 1
        steps.append(f"{Role.WORKER}:{name}{f'-{seen[name]}' if seen[name] > 1 else ''}")
    return steps


def _record(work: object) -> Findings:
    if work is None:
        return Findings(exit_status=0)
    if not isinstance(work, Work):
        raise Malformed(f"returned {_kind(work)}, not Work")
    if not isinstance(work.summary, str):
        raise Malformed(f"returned Work whose summary is {_kind(work.summary)}, not text")
    try:
        data = to_json(work.data, inf_nan_mode="strings")
        paths = [str(Path(path).absolute()) for path in _paths(work.files)]
    except (TypeError, ValueError) as error:
        raise Malformed(f"returned Work that cannot be recorded ({error})") from None
    if len(data) + len(work.summary) > LARGEST_WORK:
        raise Malformed(
            f"returned more than {LARGEST_WORK:,} bytes of Work; put the bulk in a file"
        )
    files = {path: _digest(path) for path in paths}
    if missing := [path for path, digest in files.items() if not digest]:
        raise Malformed(f"named {missing[0]}, which is not a file that can be read")
    plain = json.loads(data)
    return Findings(
        exit_status=0,
        summary=work.summary,
        data=plain,
        files=files,
        delivered=not is_placeholder(work.summary)
        or holds_substance(plain)
        or any(map(_has_content, paths)),
    )


def _paths(files: Sequence[str | os.PathLike[str]] | None) -> Sequence[str | os.PathLike[str]]:
    return [files] if isinstance(files, str | os.PathLike) else files or []


def _results(checks: object) -> tuple[Result, ...]:
    if checks is None or isinstance(checks, Check):
        checks = [checks] if checks else []
    if isinstance(checks, str) or not isinstance(checks, Iterable):
        raise Malformed(f"returned {_kind(checks)}, not a list of Checks")
    return tuple(
        Result(check.name, Outcome.PASSED if check.passed else Outcome.FAILED, check.detail)
        for check in map(checked, checks)
    )


def _digest(path: str) -> str:
    """The file's SHA-256, or nothing if it is not a regular file that can be read."""
    try:
        if not Path(path).is_file():
            return ""
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return ""


def _has_content(path: str) -> bool:
    if is_marker(path) or Path(path).stat().st_size > _LARGEST_PLACEHOLDER:
        return True
    return not is_placeholder(Path(path).read_text("utf-8-sig", "replace"))


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
