"""Calls git on one repository of the runtime's own. No argument comes from a todo's text."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...base.redaction import redact
from ..judge.wording import last_words

NAME, EMAIL = "Onceproof", "onceproof@localhost"
# A command can write its worktree's configuration, so none of it may make git run a program.
_OPTIONS = (
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "core.quotePath=false"),
    *("-c", "core.splitIndex=false"),
    *("-c", "gc.autoDetach=false"),
    # Checkouts executor_for the mirror's objects, and it cannot see which.
    *("-c", "gc.pruneExpire=never"),
    "--no-replace-objects",
)
# Set when a worker is started from a git hook; they would point us at somebody's repository.
_REDIRECTIONS = frozenset(
    f"GIT_{name}"
    for name in ("DIR", "WORK_TREE", "INDEX_FILE", "OBJECT_DIRECTORY", "COMMON_DIR", "NAMESPACE")
)
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", NAME), ("EMAIL", EMAIL))
}


class GitError(Exception):
    """Git refused. The message is a phrase with its own words, redacted."""


class Entry(NamedTuple):
    """A path that differs between two trees. A side that lacks it has only zeros."""

    path: str
    status: str
    old_mode: str
    old_blob: str
    new_mode: str
    new_blob: str

    def reversed(self) -> "Entry":
        return Entry(self.path, "M", self.new_mode, self.new_blob, self.old_mode, self.old_blob)


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    return {**inherited, **_IDENTITY, "GIT_TERMINAL_PROMPT": "0"}


class Git:
    """The folder is always named, so that git never finds a repository further up instead."""

    def __init__(self, folder: Path, *, bare: bool = False) -> None:
        self.folder = folder
        self.directory = folder if bare else folder / ".git"
        self._location = [f"--git-dir={self.directory}"]
        self._location += [] if bare else [f"--work-tree={folder}"]

    def command(self, *arguments: str) -> list[str]:
        return ["git", *_OPTIONS, *self._location, *arguments]

    def __call__(self, *arguments: str, stdin: str = "", env: Mapping[str, str] = {}) -> str:
        return call(self.command(*arguments), self.folder, stdin=stdin, env=env)

    def answer(self, *arguments: str) -> str | None:
        """The output of a question to which git says "no" by failing."""
        try:
            return self(*arguments)
        except GitError:
            return None

    def stream(self, *arguments: str) -> Iterator[bytes]:
        """Output that may be too large to hold."""
        with subprocess.Popen(
            self.command(*arguments),
            cwd=self.folder,
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            while process.stdout and (block := process.stdout.read(256 * 1024)):
                yield block
        if process.returncode:
            raise GitError(f"git {arguments[0]} exited {process.returncode}")

    def text_of(self, blob: str, limit: int = 4 * 1024 * 1024) -> str:
        """The start of a file, or nothing for the side of an `Entry` that lacks it."""
        content = b""
        for block in self.stream("cat-file", "blob", blob) if blob.strip("0") else ():
            content += block
            if len(content) > limit:
                break
        return content.decode("utf-8-sig", "replace")

    def differences(self, old: str, new: str) -> list[Entry]:
        fields = self("diff-tree", "-r", "-z", "--no-renames", old, new).split("\0")
        entries = []
        for header, path in zip(fields[0::2], fields[1::2], strict=False):
            old_mode, new_mode, old_blob, new_blob, status = header.lstrip(":").split()
            entries.append(Entry(path, status, old_mode, old_blob, new_mode, new_blob))
        return entries

    def overlay(self, tree: str, entries: Iterable[Entry]) -> str:
        """`tree`, with the new side of each entry in place of what it has there."""
        removals_first = sorted(entries, key=lambda entry: entry.new_mode)
        lines = "".join(
            f"{each.new_mode} {each.new_blob}\t{each.path}\0" for each in removals_first
        )
        with scratch_index() as index:
            self("read-tree", tree, env=index)
            self("update-index", "-z", "--index-info", stdin=lines, env=index)
            return self("write-tree", env=index)

    def commit(self, tree: str, parent: str, message: str) -> str:
        return self("commit-tree", "--no-gpg-sign", "-p", parent, tree, stdin=message)


@contextmanager
def scratch_index() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="onceproof-index-") as folder:
        yield {"GIT_INDEX_FILE": f"{folder}/index"}


def call(command: list[str], cwd: Path, *, stdin: str = "", env: Mapping[str, str] = {}) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**environment(), **env},
            input=os.fsencode(stdin),
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise GitError(f"git cannot be run ({error})") from None
    if done.returncode:
        raise GitError(last_words(redact(done.stderr.decode(errors="replace"))) or "git failed")
    return os.fsdecode(done.stdout).removesuffix("\n")
