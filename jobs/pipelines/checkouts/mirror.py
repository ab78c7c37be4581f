"""This host's copy of a pipeline's repository, and all traffic with the original."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...base.redaction import Redactor
from ..judge.wording import last_words, short
from ..processes.output import Output
from ..processes.process import run_command
from .git import EMAIL, NAME, Git, GitError, call, environment
from .workspace import locked, remove

# Long enough to outlast a dropped connection, short enough to report a wrong name at once.
_PAUSES = (0.2, 1.0)
_LEAST_PATIENCE = 600


class Mirror:
    """The repository's address is never written to disk, since it may hold a password."""

    def __init__(
        self, folder: Path, repo: str, timeout: float, should_stop: Callable[[], bool]
    ) -> None:
        self.git = Git(folder, bare=True)
        self._repo, self._should_stop = repo, should_stop
        self._timeout = max(timeout, _LEAST_PATIENCE)

    def pin(self, ref: str) -> str:
        """The commit that `ref` is at in the repository, now."""
        local = f"refs/fetched/{hashlib.sha256(ref.encode()).hexdigest()[:16]}"
        with self._writing() as lock:
            fetch = ("fetch", "--quiet", "--update-shallow", "--force", "--no-recurse-submodules")
            self._talk(self.git, [*fetch, "--", self._repo, f"{ref}:{local}"], holding=[lock])
            return self.git("rev-parse", "--verify", f"{local}^{{commit}}")

    def obtain(self, commit: str, *refs: str) -> None:
        """Makes sure that `commit` is here, fetching `refs` in turn and at last the commit."""
        for ref in (*refs, commit):
            if self._has(commit):
                return
            try:
                self.pin(ref)
            except GitError as error:
                if ref == commit:
                    raise GitError(f"{short(commit)} cannot be fetched: {error}") from None

    def tip(self, branch: str) -> str | None:
        ref = f"refs/heads/{branch}"
        listed = self._talk(self.git, ["ls-remote", "--", self._repo, ref]).splitlines()
        return next((line.split()[0] for line in listed if line.endswith(f"\t{ref}")), None)

    def push(self, source: Git, commit: str, branch: str) -> None:
        # The branch is the todo's alone, and a lost attempt may have pushed to it.
        push = ("push", "--quiet", "--force", "--no-follow-tags", "--recurse-submodules=no")
        self._talk(source, [*push, "--", self._repo, f"{commit}:refs/heads/{branch}"])

    def check_out(self, folder: Path, commit: str, branch: str | None = None) -> Git:
        """A checkout that borrows this mirror's objects and shares nothing else.

        `git worktree` would also share refs, hooks and configuration, through which a worker
        could reach the checkouts that verify it.
        """
        call(["git", "init", "--quiet", "--template=", str(folder)], folder.parent)
        git, mirror = Git(folder), self.git.directory
        _append(git.directory / "objects/info/alternates", str(mirror / "objects"))
        _append(git.directory / "config", f"[user]\n\tname = {NAME}\n\temail = {EMAIL}")
        # Merely running the tests must not count as a change.
        _append(git.directory / "info/exclude", "__pycache__/")
        with suppress(FileNotFoundError):
            shutil.copy(mirror / "shallow", git.directory)
        # Builds often take their version from a tag.
        if tags := self.git(
            "for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags"
        ):
            git("update-ref", "--stdin", stdin=f"{tags}\n")
        git("checkout", "--quiet", *(["-B", branch] if branch else ["--detach"]), commit)
        return git

    def _has(self, commit: str) -> bool:
        return self.git.answer("cat-file", "-e", f"{commit}^{{commit}}") is not None

    @contextmanager
    def _writing(self) -> Iterator[int]:
        folder = self.git.folder
        with locked(folder, self._timeout, self._should_stop) as lock:
            if not folder.exists():
                draft = folder.with_suffix(".new")
                remove(draft)
                call(["git", "init", "--quiet", "--bare", "--template=", str(draft)], folder.parent)
                draft.rename(folder)
            # No other git writes here while the lock is ours, so these are from a killed one.
            for stale in (*folder.glob("*.lock"), *folder.glob("refs/**/*.lock")):
                stale.unlink()
            yield lock

    def _talk(self, git: Git, arguments: list[str], holding: Sequence[int] = ()) -> str:
        for pause in (*_PAUSES, None):
            output = Output(Redactor(), 64 * 1024)
            ending = run_command(
                git.command(*arguments),
                cwd=git.folder,
                env=environment(),
                timeout=self._timeout,
                output=output,
                should_stop=self._should_stop,
                holding=holding,
            )
            if ending.status == 0:
                return output.text()
            if pause is None or ending.problem:
                break
            time.sleep(pause)
        raise GitError(f"git {arguments[0]} {ending.complaint}: {last_words(output.ending())}")


def _append(file: Path, line: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as stream:
        stream.write(os.fsencode(f"{line}\n"))
