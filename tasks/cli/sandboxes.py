"""`doctor`'s look at the sandbox of each pipeline of commands."""

from collections.abc import Iterator

from ...config.pipeline_file import load_pipeline_file
from ...config.settings import Settings
from ...jobs.admin.doctor import Finding, Level, fine, problem
from ...jobs.pipelines.commands.launcher import view_for
from ...jobs.pipelines.runner import CannotStart
from ..pipelines.from_file import DEFAULT_FILE, workspace_of


def sandboxes(settings: Settings) -> Iterator[Finding]:
    """It speaks for this host and this user, which may not be the workers'."""
    if settings.pipeline_file is None and not DEFAULT_FILE.exists():
        return
    specs = load_pipeline_file(settings.pipeline_file or DEFAULT_FILE)
    workspace = workspace_of(settings).shared_by(specs)
    for name, spec in specs.items():
        try:
            view = view_for(spec, workspace)
        except CannotStart as error:
            cause, _, fix = str(error).partition(". ")
            yield problem("sandbox", f"This host would refuse to run {name!r}. {cause}.", f"{fix}.")
            continue
        if view:
            yield fine("sandbox", f"The sandbox of {name!r} works on this host.")
        else:
            message = f"{name!r} has no sandbox, so its commands have all of the worker's access."
            yield Finding("sandbox", Level.NOTE, message, "Take `sandbox = false` out.")
