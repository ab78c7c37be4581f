"""`onceproof pipelines`."""

from dataclasses import asdict

import click

from ....config.pipeline_file import nearest
from ....jobs.pipelines.rehearsal import rehearse
from ...pipelines.from_file import workspace_of
from ..arguments import options
from ..output import screen, todo_watch
from ..output.failures import BadUsage
from ..target import current_target


@click.group()
def pipelines() -> None:
    """Try a pipeline of commands before it gets a todo.

    \b
    onceproof pipelines check fix
    """


@pipelines.command()
@click.argument("name")
@click.option("-v", "--verbose", is_flag=True, help="Also print what the commands print.")
@options.json_flag
def check(name: str, verbose: bool, as_json: bool) -> None:
    """Run setup and the verifier on the base, here, and say what a todo would meet.

    The exit status is 1 if every todo would fail.

    \b
    onceproof pipelines check fix
    """
    target = current_target()
    _ = target.tasks  # pipelines are defined in their modules
    known = target.definitions.pipelines.all()
    if name not in known:
        hint = nearest(name, known) if known else "write onceproof.toml"
        raise BadUsage(f"There is no pipeline {name!r}; {hint}")

    def log(text: str) -> None:
        if verbose:
            click.echo(todo_watch.printable(text), nl=False, err=True)

    pipeline = known[name]
    found = rehearse(pipeline, workspace_of(target.definitions.settings), log)
    if as_json:
        screen.as_json({"pipeline": name, "ok": not found.problems, **asdict(found)})
    else:
        failed = len(found.failing) + len(found.unsteady)
        tests = f"{found.passed:,} pass, {failed:,} fail, {found.skipped:,} skipped"
        screen.fields(
            [
                ("Base", found.commit and f"{pipeline.base} at {found.commit}"),
                ("Proof", str(pipeline.proof.kind)),
                ("Tests", tests if found.passed or failed or found.skipped else None),
                ("Lands on", found.lands_on),
            ]
        )
        screen.say()
        for line in (*found.notes, *found.problems):
            screen.block(line)
        screen.say(f"{name} {'would fail every todo' if found.problems else 'is ready for todos'}.")
    if found.problems:
        raise click.exceptions.Exit(1)
