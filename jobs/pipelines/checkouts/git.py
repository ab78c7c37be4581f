"""Calls git on one repository of the runtime's own. No argument comes from a todo's text."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ...base.redaction import redact
from ..judge.wording import last_words

NAME, EMAIL = "Onceproof", "onceproof@localhost"
GITLINK = "160000"
TIME_LIMIT = 600.0
_BLOCK = 256 * 1024
# Fetching and pushing obey the user's own settings, but not these.
_OPTIONS = (
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "core.quotePath=false"),
    *("-c", "core.splitIndex=false"),
    *("-c", "gc.autoDetach=false"),
    # Checkouts borrow the mirror's objects, and it cannot see which.
    *("-c", "gc.pruneExpire=never"),
    "--no-replace-objects",
)
_LOCAL = re.compile("PATH|TMPDIR|LD_LIBRARY_PATH|GIT_EXEC_PATH")
# How git, ssh and credential helpers find the user's settings, keys and proxies.
_REMOTE = re.compile(
    "HOME|USER|LOGNAME|XDG_.*|DBUS_SESSION_BUS_ADDRESS|GNUPGHOME|NETRC|KRB5.*|(?i:.*_proxy)"
    "|SSL_CERT_.*|CURL_CA_BUNDLE|(GIT|SSH|GH|GITHUB|GITLAB|GCM|AWS|AZURE|GOOGLE|CLOUDSDK)_.*"
)
# Set when a worker is started from a git hook; they would point us at somebody's repository.
_REDIRECTIONS = re.compile(
    "GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|COMMON_DIR"
    "|NAMESPACE|QUARANTINE_PATH|GRAFT_FILE|SHALLOW_FILE)"
)
_NO_SETTINGS = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_DEFAULT_REF_FORMAT": "files",
}
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", NAME), ("EMAIL", EMAIL))
}


class GitError(Exception):
    """Git refused. The message is a phrase with its own words, redacted."""


class _TimedOut(GitError):
    pass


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


class Object(NamedTuple):
    id: str
    kind: str
    size: int
    # One of the paths that it has, if it is a file or a folder.
    path: str


def environment(*, is_remote: bool = False) -> dict[str, str]:
    """Only a git that talks to the repository gets the user's settings and credentials."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _LOCAL.fullmatch(name)
        or (is_remote and _REMOTE.fullmatch(name) and not _REDIRECTIONS.fullmatch(name))
    }
    settings = {} if is_remote else _NO_SETTINGS
    return {**inherited, **settings, **_IDENTITY, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}


class Git:
    """The folder is always named, so that git never finds a repository further up instead.

    For a checkout in which commands run, `directory` is a git folder that they cannot reach.
    """

    def __init__(self, folder: Path, *, bare: bool = False, directory: Path | None = None) -> None:
        self.folder = folder
        self.directory = directory or (folder if bare else folder / ".git")
        self._location = [f"--git-dir={self.directory}"]
        self._location += [] if bare else [f"--work-tree={folder}"]

    def command(self, *arguments: str) -> list[str]:
        return ["git", *_OPTIONS, *self._location, *arguments]

    def __call__(self, *arguments: str, stdin: str | Path = "", env: Mapping[str, str] = {}) -> str:
        return call(self.command(*arguments), self.folder, stdin=stdin, env=env)

    def answer(self, *arguments: str, stdin: str = "") -> str | None:
        """The output of a question to which git says "no" by failing."""
        try:
            return self(*arguments, stdin=stdin)
        except _TimedOut:
            raise
        except GitError:
            return None

    def reading(
        self, *arguments: str, stdin: str = "", env: Mapping[str, str] = {}
    ) -> AbstractContextManager[IO[bytes]]:
        return _running(self.command(*arguments), self.folder, stdin, env)

    def stream(self, *arguments: str) -> Iterator[bytes]:
        """Output that may be too large to hold."""
        with self.reading(*arguments) as output:
            while block := output.read(_BLOCK):
                yield block

    def objects(self, commit: str, since: str) -> list[Object]:
        """All that `commit` and its history hold, and `since` with its history does not."""
        listed = self("rev-list", "--objects", commit, f"^{since}")
        form = "--batch-check=%(objectname) %(objecttype) %(objectsize) %(rest)"
        lines = self("cat-file", form, stdin=f"{listed}\n").split("\n") if listed else []
        fields = (line.split(" ", 3) for line in lines)
        return [Object(name, kind, int(size), path) for name, kind, size, path in fields]

    def contents(self, objects: Sequence[Object]) -> Iterator[tuple[Object, bytes]]:
        """Each object's content, in one or more blocks."""
        asked = "".join(f"{each.id}\n" for each in objects)
        with self.reading("cat-file", "--batch", stdin=asked) as output:
            for each in objects:
                output.readline()
                for done in range(0, each.size, _BLOCK):
                    yield each, output.read(min(each.size - done, _BLOCK))
                output.readline()

    def text_of(self, blob: str, limit: int = 4 * 1024 * 1024) -> str:
        """The start of a file, or nothing for the side of an `Entry` that lacks it."""
        content = b""
        for block in self.stream("cat-file", "blob", blob) if blob.strip("0") else ():
            content += block
            if len(content) > limit:
                break
        return content.decode("utf-8-sig", "replace")

    def differences(self, old: str, new: str) -> list[Entry]:
        fields = self(
            "diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new
        ).split("\0")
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


def initialise(git: Git, *, hashes: int = 40, like: Path | None = None) -> None:
    """Makes an empty repository for ids of that length, with its history cut as `like`'s is."""
    git.folder.mkdir(exist_ok=True)
    is_apart = git.directory != git.folder / ".git"
    options = ["--bare", str(git.directory)] if is_apart else [str(git.folder)]
    options += ["--object-format=sha256"] if hashes == 64 else []
    call(["git", "init", "--quiet", "--template=", *options], git.folder.parent)
    # Merely running the tests must not count as a change.
    append(git.directory / "info/exclude", "__pycache__/")
    if like and (like / "shallow").exists():
        shutil.copy(like / "shallow", git.directory)


def append(file: Path, line: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as stream:
        stream.write(os.fsencode(f"{line}\n"))


def call(
    command: list[str], cwd: Path, *, stdin: str | Path = "", env: Mapping[str, str] = {}
) -> str:
    with _running(command, cwd, stdin, env) as output:
        return os.fsdecode(output.read()).removesuffix("\n")


@contextmanager
def _running(
    command: list[str], cwd: Path, stdin: str | Path, env: Mapping[str, str]
) -> Iterator[IO[bytes]]:
    """A pipe that a worker left in place of `.gitignore` would hold git for ever."""
    with (
        stdin.open("rb") if isinstance(stdin, Path) else tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as errors,
    ):
        if isinstance(stdin, str):
            given.write(os.fsencode(stdin))
            given.seek(0)
        try:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**environment(), **env},
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        except OSError as error:
            raise GitError(f"git cannot be run ({error})") from None
        deadline = time.monotonic() + TIME_LIMIT
        limit = threading.Timer(TIME_LIMIT, process.kill)
        limit.daemon = True
        limit.start()
        try:
            with process:
                assert process.stdout
                try:
                    yield process.stdout
                except BaseException:
                    process.kill()
                    raise
        finally:
            limit.cancel()
        if process.returncode and time.monotonic() >= deadline:
            raise _TimedOut(f"git timed out after {TIME_LIMIT:g} s")
        if process.returncode:
            errors.seek(0)
            said = last_words(redact(errors.read().decode(errors="replace")))
            raise GitError(said or f"git exited {process.returncode}")
