"""The folders that command pipelines keep on one host. Their names come from ids alone."""

import copy
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from ....config.pipeline_file import CommandPipeline
from ..runner import CannotStart, Stopped
from ..sandbox.own import Own

_LEAST_OUTPUT = 1024
_TODO_ID = re.compile(r"[0-9a-f]{16,32}")


def branch_of(todo_id: str) -> str:
    return f"onceproof/{todo_id}"


def mirror_name(repo: str) -> str:
    return f"{hashlib.sha256(os.fsencode(repo)).hexdigest()[:16]}.git"


def beside(checkout: Path, what: Literal["git", "fresh"]) -> Path:
    """The runtime's own git folder for a checkout, or its commands' home and /tmp."""
    return checkout.with_name(f"{checkout.name}.{what}")


class Workspace:
    """Also carries the host's limits on what commands may leave in it."""

    def __init__(
        self, root: Path, *, report_limit: int, output_limit: int, own: Callable[[], Own] = Own
    ) -> None:
        self.report_limit, self.output_limit = report_limit, max(output_limit, _LEAST_OUTPUT)
        self.root = root.expanduser().absolute()
        self._own = own
        self.pipelines: Mapping[str, CommandPipeline] = {}

    def shared_by(self, pipelines: Mapping[str, CommandPipeline]) -> "Workspace":
        """For one reading of the pipeline file, so that no worker spoils what judges another."""
        shared = copy.copy(self)
        shared.pipelines = pipelines
        return shared

    def own(self, repo: str) -> Own:
        """What the commands that work on `repo` must not get."""
        return self._own().on_this_host(str(self.root), repo)

    def mirror(self, repo: str) -> Path:
        return self._shelf("mirrors") / mirror_name(repo)

    def worktree(self, todo_id: str) -> Path:
        if not _TODO_ID.fullmatch(todo_id):
            raise ValueError(f"{todo_id!r} is not the id of a todo")
        return self._shelf("worktrees") / todo_id

    def todo_ids(self) -> list[str]:
        """The todos that have left anything on this host."""
        with suppress(FileNotFoundError):
            names = {path.stem for path in (self.root / "worktrees").iterdir()}
            return sorted(filter(_TODO_ID.fullmatch, names))
        return []

    @contextmanager
    def scratch(self, todo_id: str) -> Iterator[Path]:
        """A fresh private folder for a checkout, a report or a task file.

        It is outside the workspace, which may lie inside a project whose test settings a runner
        would find by looking upwards.
        """
        self.worktree(todo_id).with_suffix(".lock").touch()
        folder = Path(tempfile.mkdtemp(prefix=f"onceproof-{todo_id}-"))
        try:
            yield folder
        finally:
            remove(folder)

    def remove_scratch(self, todo_id: str) -> None:
        for folder in Path(tempfile.gettempdir()).glob(f"onceproof-{todo_id}-*"):
            remove(folder)

    def _shelf(self, name: str) -> Path:
        shelf = self.root / name
        if not shelf.is_dir():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            shelf.mkdir(mode=0o700, exist_ok=True)
            # The workspace is often inside the user's own repository.
            (shelf / ".gitignore").write_text("*\n")
        return shelf


@contextmanager
def locked(
    folder: Path, patience: float, should_stop: Callable[[], bool] = lambda: False
) -> Iterator[int]:
    """Holds the folder's lock, which the kernel frees when its last holder dies."""
    deadline, pause = time.monotonic() + patience, 0.005
    with folder.with_suffix(".lock").open("a") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise CannotStart(f"another process is still using {folder}")
            if should_stop():
                raise Stopped
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
        yield lock.fileno()


def remove(folder: Path) -> None:
    if folder.is_symlink() or not folder.is_dir():
        folder.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        # Some tools, Go among them, leave folders that their owner may not write to.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in (".", *names)):
                if not path.is_symlink():
                    with suppress(OSError):
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
