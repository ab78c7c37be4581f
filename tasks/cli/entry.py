"""The command group. Every `celery` call imports this module, so it loads next to nothing."""

import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from .. import inspect_command  # noqa: F401 - the `celery inspect` command must know it too

# Each is the attribute of that name in the module of that name.
_COMMANDS = (
    "status",
    "trends",
    "ops",
    "pause",
    "resume",
    "groups",
    "reviews",
    "todos",
    "pipelines",
    "events",
    "doctor",
    "lint",
    "migrate",
    "prune",
    "demo",
    "up",
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f".commands.{cmd_name}", __package__), cmd_name
        )
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from ...config.pipeline_file import nearest

            ctx.fail(f"There is no command {args[0]!r}; {nearest(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        from .output.failures import explained

        if os.environ.get("NO_COLOR") or getattr(ctx.obj, "no_color", False):
            ctx.color = False
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a user's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        with explained():
            return super().invoke(ctx)


_HELP = """Look at and settle guarded tasks, reviews and todos.

\b
onceproof -A shop status
celery -A shop onceproof ops list --state outcome_unknown

Exit status: 0 for success, 1 for a refusal or a finding, 2 for bad usage.
"""
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@click.group(cls=LazyGroup, help=_HELP, context_settings=_SETTINGS)
@click.pass_context
def onceproof(context: click.Context, /, **_preload_options: object) -> None:
    # Celery would let a variable such as CELERY_ONCEPROOF_PRUNE_YES answer for a person.
    context.auto_envvar_prefix = None


@click.group("onceproof", cls=LazyGroup, help=_HELP, context_settings=_SETTINGS)
@click.option(
    "-A",
    "--app",
    envvar="CELERY_APP",
    metavar="MODULE",
    help="Your Celery app, as for `celery -A`. Without it, ./onceproof.toml is served.",
)
@click.version_option(package_name="onceproof", message="%(version)s")
def main(app: str | None) -> None:
    """The `onceproof` script. The app is imported later, by the commands that need it."""
