"""`onceproof lint`."""

from dataclasses import asdict

import click

from ....jobs.base.phrases import counted
from ..arguments import options
from ..output import screen
from ..target import current_target
from ..unguarded import REASON_OPTION, Exposure, exposures


@click.command()
@options.json_flag
def lint(as_json: bool) -> None:
    """Find tasks that retry or are redelivered without a guard.

    It needs no server. The exit status is 1 if there is such a task, unless that task says why it
    is safe: @app.task(unguarded="It only reads.")

    \b
    onceproof -A shop lint
    """
    target = current_target()
    if not target.is_named:
        raise click.UsageError("Name the app whose tasks to check, with -A.")
    found, guarded, total = exposures(target.tasks)
    faults = [each for each in found if each.reason is None]
    excused = [each for each in found if each.reason is not None]
    if as_json:
        screen.as_json(
            {
                "ok": not faults,
                "tasks": total,
                "guarded": guarded,
                "findings": [asdict(each) for each in faults],
                "excused": [asdict(each) for each in excused],
            }
        )
    else:
        _tell(faults, len(excused), guarded, total)
    if faults:
        raise click.exceptions.Exit(1)


def _tell(faults: list[Exposure], excused: int, guarded: int, total: int) -> None:
    for each in faults:
        place = f"{each.file}:{each.line}: " if each.file else ""
        task = screen.styled(each.task, bold=True)
        screen.say(place, task, " can run twice: ", "; ".join(each.causes), ".")
    if faults:
        screen.say()
        screen.say("Guard each with @once.task, or say why a repeat is harmless:")
        screen.say(f'  @app.task(..., {REASON_OPTION}="It only reads.")')
        screen.say()
    screen.say(
        f"{counted(total, 'task')}: {guarded:,} guarded, {excused:,} with a stated reason, "
        f"{len(faults):,} that can run twice."
    )
