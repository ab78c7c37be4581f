"""A todo's own checkout, in which its planner and its worker run."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from ..runner import CannotStart
from . import guest, lfs, snapshot, submodules
from .git import GITLINK, Entry, Git, Object
from .mirror import Mirror
from .snapshot import Snapshot, is_folder
from .workspace import Workspace, beside, branch_of, locked, remove


class Worktree:
    """Found by the todo's id, on any host. Use it only while holding its lock."""

    _mirror: Mirror
    _refs: dict[str, str]

    def __init__(self, workspace: Workspace, todo_id: str) -> None:
        self.folder = workspace.worktree(todo_id)
        self.branch = branch_of(todo_id)
        self.git = Git(self.folder, directory=beside(self.folder, "git"))
        # While this file exists, the worktree holds the only copy of some work.
        self.unpushed = self.git.directory / "onceproof-unpushed"
        self._stranded = self.git.directory / "onceproof-stranded"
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
        # For a worker's `git diff main`.
        is_a_name = base not in (base_commit, "HEAD", "@", self.branch, "onceproof")
        is_a_name = is_a_name and mirror.git.answer("check-ref-format", f"refs/heads/{base}") == ""
        self._mirror, self._refs = mirror, {f"refs/heads/{base}": base_commit} if is_a_name else {}
        remove(beside(self.folder, "fresh"))
        if not self.folder.exists():
            # It appears whole or not at all, whenever this process dies.
            draft = self.folder.with_suffix(".new")
            remove(draft)
            git = mirror.attach(draft, self.git.directory, commit)
            mirror.fill(git, commit, self.branch, self._refs)
            draft.rename(self.folder)
        elif not (self.git.directory / "index").exists():
            # The first release made it, with one `.git` for the commands and the runtime.
            mirror.attach(self.folder, self.git.directory, commit)("read-tree", commit)
            mirror.give_git(self.git, commit, self.branch, self._refs)

    def wrong_branch(self) -> str | None:
        branch = guest.branch_of(self.folder)
        if branch == self.branch:
            return None
        found = f"the branch {branch[:200]}" if branch else "no branch"
        return f"the worktree {self.folder} is on {found}, not on {self.branch}"

    def reset(self, commit: str) -> None:
        """Drops whatever a lost attempt or a refused run left, with its commits.

        Ignored files stay, as they are often caches, and so does stranded work.
        """
        for stale in self.git.directory.glob("*.lock"):
            stale.unlink()
        stranded = self.stranded()
        for path in submodules.commits_in(self.git, commit).keys() - stranded:
            if is_folder(self.folder, path):
                remove(self.folder / path)
        self.git("read-tree", "--reset", "-u", commit)
        spared = (re.sub(r"([^\w/])", r"\\\1", path) for path in stranded)
        self.git("clean", "--quiet", "-ffd", *(f"--exclude=/{path}" for path in spared))
        self._mirror.fill(self.git, commit, self.branch, self._refs)

    def snapshot(self, commit: str = "HEAD") -> Snapshot:
        return snapshot.take(self.git, commit, self._mirror.git.directory)

    def commit(self, start: str, before: Snapshot, message: str) -> str:
        """Commits what the worker changed since the snapshot `before`, after its own commits.

        What no commit can hold is then `stranded`.
        """
        parent = guest.take_commits(self.git, start)
        links = [each for each in self.git.differences(start, parent) if each.new_mode == GITLINK]
        now = self.snapshot(self.git.overlay(parent, (each.reversed() for each in links)))
        # What set-up and the planner left is not the worker's, unless it changed that too.
        touched = {entry.path for entry in self.git.differences(before.tree, now.tree)}
        leftovers = self.git.differences(start, before.tree)
        undone = [entry.reversed() for entry in leftovers if entry.path not in touched]
        moved = self._settle_nested(start, before, now, links)
        tree = self.git.overlay(now.tree, undone + moved) if undone or moved else now.tree
        is_committed = self.git("rev-parse", f"{parent}^{{tree}}") == tree
        return parent if is_committed else self.git.commit(tree, parent, message)

    def stranded(self) -> list[str]:
        """The repositories inside the worktree that hold the only copy of some work."""
        with suppress(FileNotFoundError, ValueError):
            return list(json.loads(self._stranded.read_text()))
        return []

    def large_files(self, objects: list[Object]) -> dict[Object, Path]:
        """The LFS content that these objects point to, as far as this host has it."""
        small = [o for o in objects if o.kind == "blob" and o.size <= lfs.LONGEST_POINTER]
        store, found = self._mirror.git.directory, {}
        for pointer, content in self.git.contents(small):
            if oid := lfs.named_by(content):
                # Only the worker's git has what it committed and then changed again.
                if file := guest.plain_file(self.folder, f".git/{lfs.place_of(oid)}"):
                    lfs.keep(file, store)
                if (store / lfs.place_of(oid)).exists():
                    found[pointer] = store / lfs.place_of(oid)
        return found

    def is_worth_keeping(self) -> bool:
        """Whether it may hold work that no branch in the repository has."""
        marks = (self.unpushed, self.folder / ".git" / self.unpushed.name)
        is_unpushed = any(map(os.path.exists, marks)) or bool(self.stranded())
        return self.folder.exists() and (is_unpushed or self.wrong_branch() is not None)

    def discard(self) -> bool:
        """Removes all that the todo left on this host. False while a command still uses it."""
        with suppress(CannotStart), locked(self.folder, patience=0):
            self._workspace.remove_scratch(self._todo_id)
            draft = self.folder.with_suffix(".new")
            remove(draft)
            with suppress(FileNotFoundError):
                remove(self.folder.rename(draft))
            remove(beside(self.folder, "fresh"))
            remove(self.git.directory)
            self.folder.with_suffix(".lock").unlink(missing_ok=True)
            return True
        return False

    def _settle_nested(
        self, start: str, before: Snapshot, now: Snapshot, links: list[Entry]
    ) -> list[Entry]:
        """Returns the submodules that were moved to a published commit. The rest is stranded."""
        known, earlier = submodules.commits_in(self.git, start), self.stranded()
        committed = {entry.path: entry.new_blob for entry in links if entry.path in known}
        moved, stranded = [], []
        for path, nested in now.nested.items():
            is_changed = nested != before.nested.get(path) or path in earlier
            commit = nested.head if is_changed else committed.get(path)
            if not is_changed and commit is None:
                continue
            mirror = commit and path in known and self._mirror.submodule(path, commit, start)
            tree = mirror and mirror.git("rev-parse", f"{commit}^{{tree}}")
            if commit and tree and (tree == nested.tree or not is_changed):
                moved.append(Entry(path, "M", GITLINK, known[path], GITLINK, commit))
            else:
                stranded.append(path)
        self._stranded.write_text(json.dumps(stranded))
        return moved
