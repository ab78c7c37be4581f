"""Where a run starts, if not from the base alone: other todos' work, or work that is done."""

from dataclasses import replace

from ....config.pipeline_file import CommandPipeline
from ..checkouts.git import GitError
from ..checkouts.workspace import Workspace, branch_of
from ..evidence import Findings
from ..judge.wording import short
from ..processes.output import Output
from ..runner import CannotStart, Order
from .changes import describe
from .file_roles import Layout
from .lander import branch_to_land_on
from .launcher import redactor_for
from .merging import Conflict, contains, merge
from .repository import mirror_for


class StartingPoint:
    def __init__(self, spec: CommandPipeline, workspace: Workspace, order: Order) -> None:
        self._spec, self._workspace, self._order = spec, workspace, order
        self._mirror = mirror_for(spec, workspace, order)
        self._branch = branch_of(order.assignment.todo.id)

    def prepare(self, pinned: Findings) -> Findings:
        """`pinned` has the base as it stands."""
        order, base, lands_on = self._order, pinned.base_commit, self._order.lands_on
        try:
            if self._spec.land and lands_on is None:
                lands_on = branch_to_land_on(self._spec, self._mirror)
            if order.base_commit is None and base:
                base = self._with_earlier_work(base)
            if order.adopts:
                self._take_over(str(order.start_commit))
        except (GitError, OSError) as error:
            raise CannotStart(f"what it starts from cannot be had: {error}") from None
        return replace(pinned, base_commit=base, lands_on=lands_on)

    def fetch(self) -> None:
        """A base that holds other todos' work is on no branch but this todo's."""
        if self._order.builds_on:
            try:
                self._mirror.obtain(self._order.pinned_base, f"refs/heads/{self._branch}")
            except (GitError, OSError) as error:
                raise CannotStart(f"what it starts from cannot be had: {error}") from None

    def adopt(self) -> Findings:
        """What the worker's step records when the work is there already."""
        git, commit = self._mirror.git, str(self._order.start_commit)
        diff = Output(redactor_for(self._spec).for_prose(), self._workspace.output_limit)
        try:
            self._mirror.obtain(commit, f"refs/heads/{self._branch}")
            found = describe(git, self._order.pinned_base, commit, Layout(git, self._spec), diff)
        except (GitError, OSError) as error:
            return Findings(problem=f"could not read the work {short(commit)}: {error}")
        self._order.log(f"No worker runs. The work is {short(commit)}.\n")
        return replace(found, exit_status=0, branch=self._branch)

    def _with_earlier_work(self, base: str) -> str:
        for branch, commit in self._order.builds_on:
            self._mirror.obtain(commit, f"refs/heads/{branch}")
        lacking = [at for _, at in self._order.builds_on if not contains(self._mirror, base, at)]
        if not lacking:
            return base
        why = f"Merge the work that {self._branch} comes after"
        try:
            return merge(self._mirror, self._workspace, self._order, base, lacking, why)
        except Conflict as files:
            raise CannotStart(
                f"{self._spec.base} and the work of the todos that it comes after conflict in "
                f"{files}. Merge that work into {self._spec.base}, and start the follow-up"
            ) from None

    def _take_over(self, commit: str) -> None:
        if self._order.branch != self._branch:
            self._mirror.obtain(commit, f"refs/heads/{self._order.branch}")
            self._order.confirm()
            self._mirror.push(self._mirror.git, commit, self._branch)
