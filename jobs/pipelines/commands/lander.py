"""The step that pushes verified work to the base. It looks first, so it is safe to repeat."""

import re
from pathlib import Path

from ....config.pipeline_file import CommandPipeline
from ..checkouts.git import Git, GitError, environment
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace, branch_of
from ..evidence import Findings, Landed
from ..judge.wording import short
from ..runner import CannotStart, Order
from .merging import Conflict, contains, merge
from .repository import mirror_for

_TAKES_A_PUSH = {"updateinstead", "ignore", "warn", "false"}


def branch_to_land_on(spec: CommandPipeline, mirror: Mirror) -> str:
    """Refuses, before any work is done, a base that could not take it."""
    branch = mirror.head() if spec.base == "HEAD" else spec.base.removeprefix("refs/heads/")
    if branch is None or mirror.tip(branch) is None:
        raise CannotStart(f"`land` needs a base that is a branch, and {spec.base} is not one")
    if Path(spec.repo, ".git").is_dir():
        theirs = Git(Path(spec.repo))
        is_checked_out = theirs.answer("symbolic-ref", "HEAD") == f"refs/heads/{branch}"
        ask = ("config", "--default=", "receive.denyCurrentBranch")
        policy = theirs(*ask, env=environment(is_remote=True)) if is_checked_out else ""
        if is_checked_out and policy.lower() not in _TAKES_A_PUSH:
            raise CannotStart(
                f"nothing can land on {branch} while it is checked out in {spec.repo}. Use a bare "
                "repository, switch that one to another branch, or let a push update its files: "
                "git config receive.denyCurrentBranch updateInstead"
            )
    return branch


class Lander:
    def __init__(self, spec: CommandPipeline, workspace: Workspace, order: Order) -> None:
        self._workspace, self._order = workspace, order
        self._mirror = mirror_for(spec, workspace, order)
        self._branch, self._commit = str(order.lands_on), str(order.head_commit)

    def run(self) -> Findings:
        try:
            return self._land()
        except (GitError, OSError) as error:
            return self._found(Landed.UNKNOWN, f"could not finish, and will try again: {error}")

    def _land(self) -> Findings:
        order, mirror = self._order, self._mirror
        if mirror.tip(self._branch) is None:
            return self._found(Landed.REFUSED, f"the branch {self._branch} is gone")
        tip = self._tip()
        if not self._has_commit():  # Had it landed, it would have come with the tip.
            return self._found(Landed.REFUSED, "its branch has lost the commit that was verified")
        if contains(mirror, tip, self._commit):
            return self._found(Landed.YES)
        if not order.may_land():
            return self._found(Landed.REFUSED, "it was cancelled")
        if not self._is_onto(tip):
            return self._merge_onto(tip)
        order.confirm()
        try:
            mirror.fast_forward(self._commit, self._branch)
        except GitError as error:
            if self._tip() != tip:  # Another was quicker, or only the answer was lost.
                return self._land()
            if not _is_refusal(str(error)):
                raise
            return self._found(Landed.REFUSED, f"it could not be pushed to {self._branch}: {error}")
        return self._found(Landed.YES)

    def _has_commit(self) -> bool:
        own = branch_of(self._order.assignment.todo.id)
        try:
            self._mirror.obtain(self._commit, f"refs/heads/{own}")
        except GitError:
            if self._mirror.tip(own) == self._commit:
                raise
            return False
        return True

    def _is_onto(self, tip: str) -> bool:
        """Whether the work was verified on `tip`, or on that and the work that it comes after."""
        base = self._order.pinned_base
        return tip == base or (contains(self._mirror, base, tip) and self._carries_others(tip))

    def _carries_others(self, tip: str) -> bool:
        return any(not contains(self._mirror, tip, each) for _, each in self._order.builds_on)

    def _merge_onto(self, tip: str) -> Findings:
        order, there = self._order, f"{self._branch} ({short(tip)})"
        if not contains(self._mirror, tip, order.pinned_base) and not self._carries_others(tip):
            # A merge would bring back the commits that somebody took out.
            problem = f"{there} was rewritten, and has lost its base {short(order.pinned_base)}"
            return self._found(Landed.CONFLICT, problem)
        why = f"Merge {branch_of(order.assignment.todo.id)} into {self._branch}"
        try:
            merged = merge(self._mirror, self._workspace, order, tip, [self._commit], why)
        except Conflict as files:
            return self._found(Landed.CONFLICT, f"it conflicts with {there} in {files}")
        return Findings(
            exit_status=0,
            summary=f"{self._branch} has moved to {short(tip)}, so the merge is verified",
            landed=Landed.BASE_MOVED,
            base_commit=tip,
            commit=merged,
        )

    def _tip(self) -> str:
        return self._mirror.pin(f"refs/heads/{self._branch}")

    def _found(self, outcome: Landed, problem: str | None = None) -> Findings:
        return Findings(
            exit_status=0,
            problem=problem,
            summary="" if problem else f"{short(self._commit)} is on {self._branch}",
            landed=outcome,
            lands_on=self._branch,
            commit=self._commit,
        )


def _is_refusal(complaint: str) -> bool:
    """A push that was cut off may yet be made, and a locked branch may come free."""
    return "rejected]" in complaint and not re.search(
        "cannot lock|failed to (update|lock)", complaint
    )
