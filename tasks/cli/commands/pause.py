"""`onceproof pause`."""

import click

from ....jobs.admin import holds
from ..arguments import options
from ..arguments.naming import guarded_task_named
from ..output import screen, shapes
from ..target import current_target


@click.command()
@click.argument("task")
@options.by
@options.json_flag
def pause(task: str, by: str, as_json: bool) -> None:
    """Start no attempt of a task until it is resumed.

    Running attempts finish, and calls are still recorded.

    \b
    onceproof -A shop pause charge
    """
    target = current_target()
    runtime, task = target.runtime, guarded_task_named(target, task)
    has_changed = runtime.operations.pause(task, by)
    held = holds.of_task(runtime.database, task)
    if as_json:
        screen.as_json({"task": task, "changed": has_changed, "holds": map(shapes.hold, held)})
        return
    if has_changed:
        screen.say(f"Paused {task}. Running attempts finish, and new calls wait.")
    else:
        screen.say(f"{task} was paused already. Nothing was changed.")
    for it in held:
        screen.say(f"  {it.why(screen.moment)} Waiting: {it.amount}.")
    screen.commands([("Let it go on", target.command("resume", task))])
