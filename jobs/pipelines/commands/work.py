"""The steps that run in a todo's own worktree: its planner and its worker."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from ....config.pipeline_file import CommandPipeline
from ...base.redaction import Redactor
from ..checkouts.git import Git, GitError
from ..checkouts.snapshot import Snapshot
from ..checkouts.workspace import Workspace, locked
from ..checkouts.worktree import Worktree
from ..evidence import Findings, Role
from ..judge.wording import last_words, listing
from ..processes.output import Output
from ..runner import CannotStart, Order
from ..sandbox.own import passwords_in
from .changes import describe
from .file_roles import Layout
from .launcher import Launcher, view_for
from .leaks import find_leaks, known_values
from .repository import mirror_for

# An attempt that was given up notices within seconds, unless its process is frozen.
_LOCK_GRACE_SECONDS = 30


class Work:
    def __init__(self, spec: CommandPipeline, workspace: Workspace) -> None:
        self._spec, self._workspace = spec, workspace

    def prepare(self, order: Order) -> Findings:
        view_for(self._spec, self._workspace)
        try:
            # Also on a resume: work should not begin if it could not be delivered.
            latest = mirror_for(self._spec, self._workspace, order).pin(self._spec.base)
        except (GitError, OSError) as error:
            raise CannotStart(f"{self._spec.base} cannot be had from `repo`: {error}") from None
        # Only the step that needs the worktree makes it, so a backlog takes no room.
        worktree = Worktree(self._workspace, order.assignment.todo.id)
        worktree.check()
        return Findings(
            exit_status=0, branch=worktree.branch, base_commit=order.base_commit or latest
        )

    def plan(self, order: Order) -> Findings:
        launcher = Launcher(self._spec, self._workspace, order)
        plan = Output(launcher.redactor.for_prose(), self._workspace.output_limit, order.log)
        with closing(launcher.output), closing(plan), self._worktree(order) as (worktree, lock):
            if problem := launcher.set_up(worktree.folder, [lock]):
                return Findings(problem=problem, output=launcher.output.text())
            ending = launcher.run(
                Role.PLANNER, self._spec.planner or [], worktree.folder, holding=[lock], stdout=plan
            )
        if ending.complaint:
            launcher.output.write(plan.ending().encode())
            problem = launcher.with_last_words(ending.complaint)
        elif not plan.is_whole:
            problem = f"printed a plan of more than {self._workspace.output_limit:,} bytes"
        return Findings(
            exit_status=ending.status,
            problem=problem,
            output=launcher.output.text(),
            plan=plan.text().strip(),
        )

    def work(self, order: Order) -> Findings:
        launcher = Launcher(self._spec, self._workspace, order)
        with closing(launcher.output), self._worktree(order) as (worktree, lock):
            if problem := launcher.set_up(worktree.folder, [lock]):
                return _unbegun(order, launcher, problem)
            before = worktree.snapshot()
            ending = launcher.run(Role.WORKER, self._spec.worker, worktree.folder, holding=[lock])
            problem = ending.complaint and launcher.with_last_words(ending.complaint)
            if problem and ending.never_began:
                return _unbegun(order, launcher, problem)
            found = self._deliver(order, worktree, before, launcher.redactor.for_prose())
        return replace(
            found,
            exit_status=ending.status,
            problem=". It also ".join(filter(None, (problem, found.problem))) or None,
            output=launcher.output.text(),
            branch=worktree.branch,
        )

    def _deliver(
        self, order: Order, worktree: Worktree, before: Snapshot, redactor: Redactor
    ) -> Findings:
        """Commits and pushes what the worker left, so that any host can verify it."""
        if fault := worktree.wrong_branch():
            return Findings(problem=f"left its branch: {fault}. Nothing was pushed or deleted")
        todo, base = order.assignment.todo, order.pinned_base
        title = last_words(redactor(todo.title), limit=1000)
        start, mirror = order.start_commit or base, mirror_for(self._spec, self._workspace, order)
        # Without the worktree, whose attributes could hide a change from the diff.
        git = Git(worktree.git.directory, bare=True)
        try:
            message = f"{title}\n\nOnceproof-Todo: {redactor(todo.key)}\n"
            commit = worktree.commit(start, before, message)
            objects = git.objects(commit, since=start)
            large_files = worktree.large_files(objects)
            order.confirm()
            worktree.unpushed.touch()
            if leaks := find_leaks(git, base, objects, large_files, self._secrets()):
                return Findings(
                    problem=f"left a secret in its work: {listing(leaks)}. Nothing was pushed. "
                    f"The work stays in {worktree.folder}, and a further run starts without it"
                )
            mirror.upload([file.name for file in large_files.values()])
            mirror.push(git, commit, worktree.branch)
        except (GitError, OSError) as error:
            worktree.unpushed.touch()
            return Findings(problem=f"could not deliver what is in {worktree.folder}: {error}")
        worktree.unpushed.unlink()
        diff = Output(redactor, self._workspace.output_limit)
        found = describe(git, base, commit, Layout(git, self._spec), diff)
        if stranded := worktree.stranded():
            return replace(
                found,
                problem=f"left work in a nested git repository, which no commit can hold: "
                f"{listing(stranded)}. It is kept in {worktree.folder}. Remove that folder's .git, "
                "or, for a submodule, check out a commit that its repository has",
            )
        return found

    def _secrets(self) -> dict[bytes, str]:
        variables = {name: os.environ.get(name, "") for name in self._spec.env.of_all()}
        passwords = (
            *self._workspace.own(self._spec.repo).passwords,
            *passwords_in([self._spec.repo]),
        )
        return known_values(variables, passwords)

    @contextmanager
    def _worktree(self, order: Order) -> Iterator[tuple[Worktree, int]]:
        """The todo's worktree, locked, on its branch, and free of what a lost attempt left."""
        patience = self._spec.timeout + _LOCK_GRACE_SECONDS
        start = order.start_commit or order.pinned_base
        worktree, mirror = (
            Worktree(self._workspace, order.assignment.todo.id),
            mirror_for(self._spec, self._workspace, order),
        )
        with locked(worktree.folder, patience, order.should_stop) as lock:
            try:
                earlier_work = [f"refs/heads/{worktree.branch}"] if order.start_commit else []
                mirror.obtain(start, *earlier_work, self._spec.base)
                worktree.open(mirror, start, self._spec.base, order.pinned_base)
                if order.is_retry:
                    worktree.reset(start)
            except (GitError, OSError) as error:
                raise CannotStart(f"its worktree cannot be made ready: {error}") from None
            yield worktree, lock


def _unbegun(order: Order, launcher: Launcher, problem: str) -> Findings:
    """The agent has not run, so nothing is pushed, and an approval has not been used."""
    return Findings(problem=problem, never_began=not order.is_retry, output=launcher.output.text())
