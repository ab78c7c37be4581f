"""Runs a pipeline whose steps are commands in a git repository."""

from collections.abc import Sequence

from ....config.pipeline_file import CommandPipeline
from ...base.redaction import Redactor
from ..checkouts.workspace import Workspace
from ..evidence import Findings, Recorded, Role
from ..runner import Order
from .lander import Lander
from .launcher import redactor_for
from .starting_point import StartingPoint
from .verification import Verification
from .work import Work


class CommandRunner:
    def __init__(self, spec: CommandPipeline, workspace: Workspace) -> None:
        self._spec, self._workspace = spec, workspace

    @property
    def workers(self) -> Sequence[str]:
        return [str(Role.WORKER)]

    @property
    def has_planner(self) -> bool:
        return self._spec.planner is not None

    def redactor(self) -> Redactor:
        return redactor_for(self._spec)

    def prepare(self, order: Order) -> Findings:
        pinned = Work(self._spec_for(order), self._workspace).prepare(order)
        return self._start(order).prepare(pinned)

    def plan(self, order: Order) -> Findings:
        self._start(order).fetch()
        return Work(self._spec_for(order), self._workspace).plan(order)

    def work(self, order: Order, step: str) -> Findings:
        if order.adopts:
            return self._start(order).adopt()
        self._start(order).fetch()
        return Work(self._spec_for(order), self._workspace).work(order)

    def baseline(self, order: Order) -> Findings:
        self._start(order).fetch()
        return Verification(self._spec_for(order), self._workspace).baseline(order)

    def verify(self, order: Order, work: Sequence[Recorded]) -> Findings:
        return Verification(self._spec_for(order), self._workspace).verify(order, work)

    def land(self, order: Order) -> Findings:
        return Lander(self._spec, self._workspace, order).run()

    def _start(self, order: Order) -> StartingPoint:
        return StartingPoint(self._spec_for(order), self._workspace, order)

    def _spec_for(self, order: Order) -> CommandPipeline:
        base = order.assignment.todo.base or self._spec.base
        return self._spec.model_copy(update={"base": base, "proof": order.proof.kind})
