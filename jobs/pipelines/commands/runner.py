"""Runs a pipeline whose steps are commands in a git repository."""

from collections.abc import Sequence

from ....config.pipeline_file import CommandPipeline
from ...base.redaction import Redactor
from ..checkouts.workspace import Workspace
from ..evidence import Findings, Recorded, Role
from ..runner import Order
from .launcher import redactor_for
from .verification import Verification
from .work import Work


class CommandRunner:
    def __init__(self, spec: CommandPipeline, workspace: Workspace) -> None:
        self._spec = spec
        self._work, self._verification = Work(spec, workspace), Verification(spec, workspace)

    @property
    def workers(self) -> Sequence[str]:
        return [str(Role.WORKER)]

    @property
    def has_planner(self) -> bool:
        return self._spec.planner is not None

    def redactor(self) -> Redactor:
        return redactor_for(self._spec)

    def prepare(self, order: Order) -> Findings:
        return self._work.prepare(order)

    def plan(self, order: Order) -> Findings:
        return self._work.plan(order)

    def work(self, order: Order, step: str) -> Findings:
        return self._work.work(order)

    def baseline(self, order: Order) -> Findings:
        return self._verification.baseline(order)

    def verify(self, order: Order, work: Sequence[Recorded]) -> Findings:
        return self._verification.verify(order, work)
