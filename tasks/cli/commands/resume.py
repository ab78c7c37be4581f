"""`onceproof resume`."""

import click

from ....jobs.admin import holds
from ....jobs.admin.doctor import listing
from .. import consent
from ..arguments import options
from ..arguments.naming import guarded_task_named
from ..output import screen, shapes
from ..target import current_target


@click.command()
@click.argument("task")
@options.by
@options.yes
@options.dry_run
@options.json_flag
def resume(task: str, by: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Let a held task go on.

    This ends a pause, the breaker's hold, and the hold after a restore. For that one it asks first.

    \b
    onceproof -A shop resume charge
    """
    target = current_target()
    runtime, task = target.runtime, guarded_task_named(target, task)
    held = holds.of_task(runtime.database, task)
    restore = next((it for it in held if it.reason is holds.Reason.RESTORE), None)
    for it in held:
        screen.say(f"{it.why(screen.moment)} Waiting: {it.amount}.", err=as_json)
    if restore:
        screen.say(screen.styled(holds.RESTORE_WARNING, fg="yellow"), err=as_json)
        screen.say("To list them: ", listing(restore, target.command), err=as_json)
    has_changed = False
    if held and consent.is_given("Go on?", yes=yes or not restore, dry_run=dry_run):
        holds.refuse_unseen(holds.of_task(runtime.database, task), [it.mark for it in held])
        has_changed = runtime.operations.resume(task, by)
    if as_json:
        shape = {"task": task, "changed": has_changed, "dry_run": dry_run}
        screen.as_json({**shape, "holds": map(shapes.hold, held)})
    elif has_changed:
        screen.say(f"Resumed {task}. What waited for that goes on.")
    elif not (held and dry_run):
        screen.say(f"{task} is not held. Nothing was changed.")
