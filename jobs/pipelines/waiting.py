"""Says what a todo waits for."""

from ...models.pipelines import line
from ...models.pipelines.line import Predecessor
from ...models.pipelines.runs import RunRecord, Stage
from ...models.pipelines.todos import TodoRecord
from ...models.postgres.statement import Executor
from .judge.wording import listing
from .values import TodoState


def waits_for(executor: Executor, todo: TodoRecord, run: RunRecord) -> str | None:
    """A phrase that follows "It waits for"."""
    if run.ended_at:
        return None
    if run.stage == Stage.LAND:
        return f"its work to land on {run.lands_on}"
    if run.stage != Stage.QUEUED and todo.state != TodoState.OPEN:
        return None
    before = line.predecessors(executor, todo.predecessors) if todo.predecessors else []
    return listing([_name(each) for each in before if each.state != TodoState.DONE]) or "its turn"


def _name(todo: Predecessor) -> str:
    if todo.key == todo.named:
        return todo.key if todo.is_started else f"{todo.key} (not started)"
    return f"{todo.key} ({todo.named} failed{'' if todo.is_started else '; not started'})"
