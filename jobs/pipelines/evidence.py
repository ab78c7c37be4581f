"""What the runtime records about a step. Only the runtime writes it, and only once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from .values import Check, Origin

# The problem of an attempt whose todo was cancelled, or that another took over.
WAS_STOPPED = "was stopped"
# The exit status with which a worker says that it cannot do the todo.
GAVE_UP = 3


class Role(StrEnum):
    """The kinds of step, in the order in which they run."""

    PREPARE = "prepare"
    PLANNER = "planner"
    WORKER = "worker"
    BASELINE = "baseline"
    VERIFIER = "verifier"
    VALIDATOR = "validator"
    LANDER = "lander"

    @classmethod
    def of(cls, step: str) -> "Role":
        """A step is named for its role; one of several workers is `worker:<name>`."""
        return cls(step.partition(":")[0])


class Tree(StrEnum):
    """The four ways to pair the base's or the worker's source with either one's tests."""

    BASELINE = "baseline"
    CONTROL = "control"
    RECHECK = "recheck"
    HEAD = "head"


class Purpose(StrEnum):
    """Why a command ran on a tree once more, after the reports had passed."""

    # With a test that must fail.
    PLANTED = "planted"
    # With junk in place of the changed source, and then of all the base's code.
    SPOILED = "spoiled"
    ALL_SPOILED = "all spoiled"
    # Without the tests that fail.
    QUIET = "quiet"
    # The witnesses, to rule out luck.
    AGAIN = "again"
    HIDDEN = "hidden"
    GATE = "gate"


class Outcome(StrEnum):
    """From best to worst."""

    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    ERROR = "error"


class Landed(StrEnum):
    """What the lander found."""

    YES = "yes"
    BASE_MOVED = "moved"
    CONFLICT = "conflict"
    REFUSED = "refused"
    UNKNOWN = "unknown"


SEVERITY = {outcome: rank for rank, outcome in enumerate(Outcome)}
FAILURES = frozenset({Outcome.FAILED, Outcome.ERROR})


class Result(NamedTuple):
    """One test or check in a report."""

    id: str
    outcome: Outcome
    detail: str = ""
    # Its file where the report tells, else its class or package.
    place: str = ""
    # This is no test, but the report's way to say that `place` could not be loaded.
    load_failure: bool = False


def merge(results: Iterable[Result]) -> tuple[Result, ...]:
    """One result for each id: the worst."""
    worst: dict[str, Result] = {}
    for result in results:
        known = worst.get(result.id)
        if known is None or SEVERITY[result.outcome] > SEVERITY[known.outcome]:
            worst[result.id] = result
    return tuple(worst.values())


@dataclass(frozen=True)
class Trial:
    """One execution of the verifier on one tree."""

    tree: Tree
    exit_status: int | None = None
    results: tuple[Result, ...] = ()
    commit: str | None = None
    problem: str | None = None
    # It failed before it could report, as when a `conftest.py` cannot be imported.
    crashed: bool = False
    purpose: Purpose | None = None
    # The files that were spoiled, the test that was planted, or the gate's name.
    subjects: tuple[str, ...] = ()


@dataclass(frozen=True)
class Change:
    """A path that differs between the base and the worker's commit."""

    path: str
    # As git says it: A(dded), M(odified), D(eleted) or T(ype changed).
    status: str
    is_test: bool = False
    is_protected: bool = False
    # It is a runner's set-up file, and gains a hook that decides how tests are reported.
    rewrites_outcomes: bool = False
    # For people: "source", "test", "test support" or "runner set-up".
    role: str = ""


class Edit(NamedTuple):
    """Says of a test that it sits in a test file which the worker changed."""

    file: str
    # False only if the test's own lines were found, the same, on both sides.
    own_lines: bool


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a runner saw of one step."""

    exit_status: int | None = None
    # Why the step failed, as a phrase that follows its name: "timed out after 5 s".
    problem: str | None = None
    # The failure came before anything was run.
    never_began: bool = False
    output: str = ""
    plan: str | None = None

    summary: str = ""
    data: Any = None
    # The SHA-256 of each file that the worker named, or that the verifier was shown.
    files: Mapping[str, str] = field(default_factory=dict)
    # Whether the worker left more than nothing, or than a placeholder.
    delivered: bool = False

    branch: str | None = None
    base_commit: str | None = None
    commit: str | None = None
    diff: str = ""
    changes: tuple[Change, ...] = ()
    lands_on: str | None = None
    landed: Landed | None = None

    trials: tuple[Trial, ...] = ()
    # Trees that were not run because they equal another, which is the value.
    same_trees: Mapping[Tree, Tree] = field(default_factory=dict)
    edits: Mapping[str, Edit] = field(default_factory=dict)
    # The trials with a purpose.
    probes: tuple[Trial, ...] = ()
    # The step found that the reports pass, and went on to probe them. The first release did not.
    is_probed: bool = False

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0 and self.problem is None

    @property
    def verifier_exit_status(self) -> int | None:
        """Of the command on head, or for a baseline on the base. Of repeats, the first not 0."""
        trees = (Tree.HEAD, Tree.BASELINE)
        statuses = [it.exit_status for it in self.trials if it.commit and it.tree in trees]
        return next((status for status in statuses if status != 0), 0 if statuses else None)

    @property
    def checks(self) -> list[Check]:
        """What the verifier reported on the work, or on the base for the baseline step."""
        own = (trial for trial in self.trials if trial.tree in (Tree.HEAD, Tree.BASELINE))
        return [
            Check(result.id, result.outcome is Outcome.PASSED, result.detail)
            for result in merge(result for trial in own for result in trial.results)
        ]


@dataclass(frozen=True, kw_only=True)
class Recorded(Origin, Findings):
    """Findings as they were stored. Users see a part, as `Evidence`."""
