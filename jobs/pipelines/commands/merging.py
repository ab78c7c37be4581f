"""Merges commits of a pipeline's repository, and puts the result on a todo's branch."""

from collections.abc import Sequence

from ..checkouts.git import GitError
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace, branch_of
from ..judge.wording import listing
from ..runner import Order


class Conflict(Exception):
    """The message lists the files."""


def contains(mirror: Mirror, tip: str, commit: str) -> bool:
    """Raises if git cannot tell, since "no" may let a commit be landed or given up."""
    return not mirror.git("rev-list", "--max-count=1", commit, f"^{tip}", "--")


def merge(
    mirror: Mirror, workspace: Workspace, order: Order, onto: str, commits: Sequence[str], why: str
) -> str:
    """A commit that has `onto` and all of `commits`, and that every host can fetch."""
    todo = order.assignment.todo
    with workspace.scratch(todo.id) as scratch:
        git = mirror.attach(scratch / "merge", scratch / "git", onto)
        git("read-tree", "--reset", "-u", onto)
        git("update-ref", "--no-deref", "HEAD", onto)
        for commit in commits:
            try:
                git("merge", "--quiet", "--ff", "--no-edit", "--no-gpg-sign", "-m", why, commit)
            except GitError:
                unmerged = git("diff", "--name-only", "-z", "--diff-filter=U").split("\0")
                if files := list(filter(None, unmerged)):
                    raise Conflict(listing(files)) from None
                raise
        merged = git("rev-parse", "HEAD")
        order.confirm()
        mirror.push(git, merged, branch_of(todo.id))
    return merged
