"""A todo's own checkout, in which its planner and its worker run."""

import shlex
import shutil
from contextlib import suppress

from ..runner import CannotStart
from .git import Git, scratch_index
from .mirror import Mirror
from .workspace import Workspace, branch_of, locked, remove


class Worktree:
    """Found by the todo's id, on any host. Use it only while holding its lock."""

    def __init__(self, workspace: Workspace, todo_id: str) -> None:
        self.folder = workspace.worktree(todo_id)
        self.branch = branch_of(todo_id)
        self.git = Git(self.folder)
        # While this file exists, the worktree holds the only copy of some work.
        self.unpushed = self.git.directory / "onceproof-unpushed"
        self._workspace, self._todo_id = workspace, todo_id

    def check(self) -> None:
        """Stops unless the worktree, if this host has it, is as the record says."""
        if self.folder.exists() and (fault := self.wrong_branch()):
            raise CannotStart(
                f"{fault}. Nothing was run or deleted. To go on: "
                f"git -C {shlex.quote(str(self.folder))} switch {self.branch}"
            )

    def open(self, mirror: Mirror, commit: str, base: str, base_commit: str) -> None:
        """Returns to the worktree, or makes it at `commit` if this host has none."""
        self.check()
        if self.folder.exists():
            return
        # It appears whole or not at all, whenever this process dies.
        draft = self.folder.with_suffix(".new")
        remove(draft)
        git = mirror.check_out(draft, commit, self.branch)
        if base != base_commit:
            # For a worker's `git diff main`. Git refuses names such as HEAD, which is harmless.
            git.answer("branch", base, base_commit)
        draft.rename(self.folder)

    def wrong_branch(self) -> str | None:
        head = self.git.answer("symbolic-ref", "--quiet", "HEAD")
        if head == f"refs/heads/{self.branch}":
            return None
        found = f"the branch {head.removeprefix('refs/heads/')}" if head else "no branch"
        return f"the worktree {self.folder} is on {found}, not on {self.branch}"

    def reset(self, commit: str) -> None:
        """Drops whatever a lost attempt left. Ignored files stay, as they are often caches."""
        self._free_git_locks()
        self.git("reset", "--quiet", "--hard", commit)
        self.git("clean", "--quiet", "-ffd")

    def snapshot(self) -> str:
        """The tree of all that is here, committed or not, except what git ignores."""
        with scratch_index() as index:
            # A copy of the index spares hashing every file, and leaves the real one as it is.
            with suppress(FileNotFoundError):
                shutil.copy2(self.git.directory / "index", index["GIT_INDEX_FILE"])
            self.git("add", "--all", env=index)
            return self.git("write-tree", env=index)

    def commit(self, start: str, before: str, message: str) -> str:
        """Commits what the worker changed since the snapshot `before`, after its own commits."""
        tree = self.snapshot()
        # What set-up and the planner left is not the worker's, unless it changed that too.
        if leftovers := self.git.differences(start, before):
            touched = {entry.path for entry in self.git.differences(before, tree)}
            undone = (entry.reversed() for entry in leftovers if entry.path not in touched)
            tree = self.git.overlay(tree, undone)
        descends = self.git.answer("merge-base", "--is-ancestor", start, "HEAD") is not None
        parent = "HEAD" if descends else start
        commit, its_tree = self.git("rev-parse", parent, f"{parent}^{{tree}}").split()
        if its_tree != tree:
            commit = self.git.commit(tree, commit, message)
        self._free_git_locks()
        self.git("reset", "--quiet", commit)
        return commit

    def is_worth_keeping(self) -> bool:
        """Whether it may hold work that no branch in the repository has."""
        return self.folder.exists() and (self.unpushed.exists() or self.wrong_branch() is not None)

    def discard(self) -> bool:
        """Removes all that the todo left on this host. False while a command still uses it."""
        with suppress(CannotStart), locked(self.folder, patience=0):
            self._workspace.remove_scratch(self._todo_id)
            draft = self.folder.with_suffix(".new")
            remove(draft)
            with suppress(FileNotFoundError):
                remove(self.folder.rename(draft))
            self.folder.with_suffix(".lock").unlink(missing_ok=True)
            return True
        return False

    def _free_git_locks(self) -> None:
        directory = self.git.directory
        for stale in (*directory.glob("*.lock"), *directory.glob("refs/**/*.lock")):
            stale.unlink()
