"""The seam between the one canvas and the two kinds of pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..base.redaction import Redactor
from .evidence import Findings, Recorded, Trial
from .judge.proofs import Proof
from .values import Assignment


class CannotStart(Exception):
    """The step did not begin, and may once a person has seen to the cause in the message."""


class Stopped(Exception):
    """The todo was cancelled, or another attempt has taken the step over."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that one attempt at a step is given."""

    assignment: Assignment
    proof: Proof
    # The commit that the run is measured against, and the one that its worker starts from.
    base_commit: str | None = None
    start_commit: str | None = None
    # No worker runs: the work is `start_commit`, which is on `branch`.
    adopts: bool = False
    branch: str | None = None
    # The branch and the commit of each todo that this one comes after.
    builds_on: Sequence[tuple[str, str]] = ()
    # What the lander pushes, and where. Once the todo is to be cancelled, it may only look.
    head_commit: str | None = None
    lands_on: str | None = None
    may_land: Callable[[], bool] = lambda: True
    # Text by path, for the verifier's trees alone.
    hidden_tests: Mapping[str, str] = field(default_factory=dict)
    # What the baseline step found, so that the verifier step need not run the base again.
    baseline: Sequence[Trial] = ()
    # An earlier attempt or run may have left the worktree half changed.
    is_retry: bool = False
    should_stop: Callable[[], bool] = lambda: False
    # Raises `Stopped` unless the attempt is certainly still wanted, however long it takes to know.
    confirm: Callable[[], None] = lambda: None
    log: Callable[[str], None] = lambda text: None

    @property
    def pinned_base(self) -> str:
        if self.base_commit is None:
            raise CannotStart("the run has no base commit")
        return self.base_commit


class Runner(Protocol):
    """Does a pipeline's steps and reports what it saw. It never decides anything."""

    @property
    def workers(self) -> Sequence[str]:
        """The name of each worker step."""

    @property
    def has_planner(self) -> bool: ...

    def redactor(self) -> Redactor:
        """Knows every secret that any of the steps is given."""

    def prepare(self, order: Order) -> Findings: ...

    def plan(self, order: Order) -> Findings: ...

    def work(self, order: Order, step: str) -> Findings: ...

    def baseline(self, order: Order) -> Findings: ...

    def verify(self, order: Order, work: Sequence[Recorded]) -> Findings: ...

    def land(self, order: Order) -> Findings: ...
