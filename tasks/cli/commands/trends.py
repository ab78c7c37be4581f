"""`onceproof trends`."""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict

import click

from ....jobs.admin.trends import WINDOWS, Point
from ....jobs.base.phrases import counted
from ..arguments import options
from ..arguments.naming import task_named
from ..output import screen, shapes
from ..output.failures import BadUsage
from ..target import current_target

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"


@click.command()
@click.option("--task", metavar="NAME", help="The task's name, or the end of it.")
@click.option(
    "--last",
    type=click.Choice(list(WINDOWS)),
    default="hour",
    help="How far back.  [default: hour]",
)
@options.json_flag
def trends(task: str | None, last: str, as_json: bool) -> None:
    """Chart each task's throughput, failures, waiting time and duration.

    \b
    onceproof -A shop trends
    onceproof -A shop trends --task charge --last day --json
    """
    if task == "":
        raise BadUsage("--task is empty. Give it a value, or leave it out.")
    target = current_target()
    found = target.runtime.overview.trends(last, task and task_named(target, task))
    if as_json:
        tasks = [
            {"task": it.task, "total": _shape(it.total), "points": list(map(_shape, it.points))}
            for it in found.tasks
        ]
        screen.as_json({"period": found.period, "behind_seconds": found.behind, "tasks": tasks})
        return
    if found.tasks:
        each = counted(found.period // 60, "minute")
        screen.say(f"The last {last}, the oldest first. Each mark is {each}.")
    else:
        screen.hint(f"{'No task has' if task is None else 'It has not'} run in the last {last}.")
    for trend in found.tasks:
        screen.heading(trend.task)
        rows = [(it.title, _bars(it.values), it.summary) for it in trend.charts]
        screen.table(rows, indent="  ", whole=True)
    if found.caveat:
        screen.hint(found.caveat)


def _bars(values: Sequence[float | None]) -> str:
    bars = _BARS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BARS
    highest = max(value or 0 for value in values)
    marks = (
        bars[math.ceil(len(bars) * (value / highest)) - 1] if value and value > 0 else " "
        for value in values
    )
    return f"|{''.join(marks)}|"


def _shape(point: Point) -> shapes.Shape:
    return {**asdict(point), "at": shapes.time(point.at)}
