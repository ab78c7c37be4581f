"""Where an app's command pipelines and their folders are."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...config.pipeline_file import load_pipeline_file
from ...config.settings import Settings
from ...jobs.pipelines.checkouts.workspace import Workspace
from ...jobs.pipelines.pipeline import Pipeline, Registry, of_commands
from .own import own_of

DEFAULT_FILE = Path("onceproof.toml")


def workspace_of(settings: Settings) -> Workspace:
    beside_file = (settings.pipeline_file or DEFAULT_FILE).parent / ".onceproof" / "workspace"
    return Workspace(
        settings.workspace or beside_file,
        report_limit=settings.max_report_bytes,
        output_limit=settings.max_output_bytes,
        own=partial(own_of, settings, settings.pipeline_file or DEFAULT_FILE),
    )


def new_registry(settings: Callable[[], Settings]) -> Registry:
    return Registry(lambda: _read_pipeline_file(settings()))


def _read_pipeline_file(settings: Settings) -> dict[str, Pipeline]:
    if settings.pipeline_file is None and not DEFAULT_FILE.exists():
        return {}
    from ...jobs.pipelines.commands.runner import CommandRunner

    workspace = workspace_of(settings)
    specs = load_pipeline_file(settings.pipeline_file or DEFAULT_FILE)
    return {
        name: of_commands(name, spec, CommandRunner(spec, workspace))
        for name, spec in specs.items()
    }
