"""Why a run waits. Only a worker can tell that it lacks a pipeline, so it leaves word."""

from collections.abc import Collection
from typing import NamedTuple

from ....config.pipeline_file import nearest
from ....models import outbox_writes
from ....models.pipelines import runs
from ....models.pipelines.runs import Idle
from ....models.postgres.statement import Executor
from ...base.text import storable
from .dispatch import StepCall


class Holdup(NamedTuple):
    cause: str
    fix: str
    was_turned_away: bool

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


def turn_away(
    executor: Executor,
    call: StepCall,
    task_id: str,
    worker: str,
    known: Collection[str],
    ttl: float,
) -> None:
    """The run goes on waiting, since a deploy may bring its pipeline."""
    pipeline = str(call.pipeline)
    hint = nearest(pipeline, sorted(known)) if known else "it defines none"
    said = f"The worker {worker} has no pipeline {pipeline!r}; {hint}"
    said += "" if said.endswith("?") else "."
    runs.note_turned_away(executor, storable(str(call.run_id)), storable(pipeline), storable(said))
    outbox_writes.turn_away(executor, storable(call.key), task_id, storable(said), ttl)


def holdup_of(executor: Executor, todo_key: str) -> Holdup | None:
    """None if the todo is with a worker or a reviewer, is between two steps, or has no live run."""
    idle = runs.idle(executor, todo_key)
    if idle is None or (idle.has_begun and idle.turned_away is None):
        return None
    return explain(idle)


def explain(idle: Idle) -> Holdup:
    return Holdup(
        idle.turned_away or "No worker has begun it.",
        f"The todo waits until a worker that defines {idle.pipeline!r} takes it. "
        "If that name is wrong, cancel the todo and add it again under a new key.",
        was_turned_away=idle.turned_away is not None,
    )
