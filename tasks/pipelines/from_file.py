"""Where an app's command pipelines and their folders are."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from ...config.pipeline_file import load_pipeline_file
from ...config.settings import Settings
from ...jobs.pipelines.checkouts.workspace import Workspace
from ...jobs.pipelines.pipeline import Pipeline, of_commands
from ...jobs.pipelines.registry import Registry
from .own import own_of

DEFAULT_FILE = Path("onceproof.toml")

_QUIET_SECONDS = 0.1
_MOST_LOOKS = 20


def workspace_of(settings: Settings) -> Workspace:
    beside_file = (settings.pipeline_file or DEFAULT_FILE).parent / ".onceproof" / "workspace"
    return Workspace(
        settings.workspace or beside_file,
        report_limit=settings.max_report_bytes,
        output_limit=settings.max_output_bytes,
        own=partial(own_of, settings, settings.pipeline_file or DEFAULT_FILE),
    )


def new_registry(settings: Callable[[], Settings]) -> Registry:
    file = _PipelineFile(settings)
    return Registry(file.read, file.stamp)


class _PipelineFile:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings, self._was_there = settings, False

    @cached_property
    def _place(self) -> tuple[Path, Workspace]:
        """As at first use, wherever the process goes later."""
        settings = self._settings()
        return (settings.pipeline_file or DEFAULT_FILE).absolute(), workspace_of(settings)

    def stamp(self) -> tuple[float, int, int] | None:
        try:
            found = self._place[0].stat()
        except OSError:
            return None
        return found.st_ctime, found.st_ino, found.st_size

    def read(self) -> dict[str, Pipeline]:
        path, workspace = self._place
        stamp = self._settled() if self._was_there else self.stamp()
        if stamp is None and not self._was_there and self._settings().pipeline_file is None:
            return {}
        from ...jobs.pipelines.commands.runner import CommandRunner

        specs, now = load_pipeline_file(path), time.time()
        self._was_there, edited_at = True, min(stamp[0], now) if stamp else now
        workspace = workspace.shared_by(specs)
        return {
            name: of_commands(name, spec, CommandRunner(spec, workspace), edited_at)
            for name, spec in specs.items()
        }

    def _settled(self) -> tuple[float, int, int] | None:
        """The first half of a file that is being written may be valid, and lack its gates."""
        stamp = self.stamp()
        for _ in range(_MOST_LOOKS):
            if stamp and time.time() - stamp[0] > _QUIET_SECONDS:
                break
            time.sleep(_QUIET_SECONDS)
            before, stamp = stamp, self.stamp()
            if stamp == before:
                break
        return stamp
