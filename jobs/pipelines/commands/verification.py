"""The steps that run the verifier: on the base, and on the work."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ....config.pipeline_file import CommandPipeline
from ..checkouts.git import GitError
from ..checkouts.workspace import Workspace
from ..evidence import Findings, Recorded, Tree
from ..judge.wording import short
from ..runner import Order
from .launcher import Launcher
from .repository import mirror_for
from .trials import Trials


class Verification:
    def __init__(self, spec: CommandPipeline, workspace: Workspace) -> None:
        self._spec, self._workspace = spec, workspace

    def baseline(self, order: Order) -> Findings:
        launcher, mirror = (
            Launcher(self._spec, self._workspace, order),
            mirror_for(self._spec, self._workspace, order),
        )
        base = order.pinned_base
        with closing(launcher.output):
            try:
                mirror.obtain(base, self._spec.base)
                trials = Trials(self._spec, self._workspace, mirror, launcher, order)
                found = Findings(exit_status=0, trials=tuple(trials.of_tree(Tree.BASELINE, base)))
            except GitError as error:
                found = Findings(problem=f"could not check the base out: {error}")
        return replace(found, output=launcher.output.text(), commit=base)

    def verify(self, order: Order, work: Sequence[Recorded]) -> Findings:
        launcher, branch = Launcher(self._spec, self._workspace, order), work[0].branch
        with closing(launcher.output):
            try:
                found = self._verify(order, launcher, str(branch), str(work[0].commit))
            except GitError as error:
                found = Findings(problem=f"could not check {branch} out: {error}")
        return replace(found, output=launcher.output.text(), branch=branch)

    def _verify(self, order: Order, launcher: Launcher, branch: str, commit: str) -> Findings:
        """Verifies what the repository has on the branch, which must be the work throughout."""
        mirror, base = mirror_for(self._spec, self._workspace, order), order.pinned_base
        moved = f"found that {branch} changed after the work {short(commit)} was recorded"
        if mirror.pin(f"refs/heads/{branch}") != commit:
            return Findings(problem=moved)
        found = Trials(self._spec, self._workspace, mirror, launcher, order).of_work(base, commit)
        return found if mirror.tip(branch) == commit else replace(found, problem=moved)
