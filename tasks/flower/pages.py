"""The pages that only read."""

from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...jobs.admin import holds
from ...jobs.admin.overview import Criteria
from ...jobs.admin.todos import StepView
from ...jobs.definitions.policy import Effect
from ...jobs.errors import NotFound
from ...jobs.pipelines.evidence import Role
from ...jobs.pipelines.values import TodoState
from ...jobs.snapshots import Group
from ...models.states import State
from . import seen
from .handler import TabHandler

if TYPE_CHECKING:
    from ..runtime import Runtime

_PAGE = 50
_GLIMPSE = 8
_RELOAD_AFTER = 5
_MOVING = (State.PENDING, State.RUNNING)
FILTERS = ("prefix", "state", "task", "error", "group")


def criteria_of(handler: TabHandler) -> Criteria:
    given: dict[str, Any] = {name: handler.query(name) or None for name in FILTERS}
    return Criteria(**given)


class Page(TabHandler):
    template: str

    async def get(self) -> None:
        values = await self.off_the_loop(self.read)
        if values.get("is_moving"):
            self.set_header("Refresh", str(_RELOAD_AFTER))
        self.show(self.template, **{"dump_seen": seen.dump, **values})

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        raise NotImplementedError

    def most(self, wanted: int) -> int:
        return min(wanted, self.services.settings.max_page)


class Attention(Page):
    template = section = "attention"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        overview, todos, few = runtime.overview, runtime.pipelines.inspection, self.most(_GLIMPSE)
        # A failed todo needs a person until its follow-up is started or cancelled.
        follow_ups = todos.summaries(TodoState.OPEN, limit=few)
        return {
            "status": overview.status(),
            "causes": overview.causes(State.OUTCOME_UNKNOWN, few),
            "reviews": overview.reviews(limit=few),
            "todos": [todos.summary(todo.follows or todo.key) for todo in follow_ups],
            "groups": overview.groups(few, unfinished=True),
            "glimpse": few,
            "open_todos": _todo_counts(runtime)[TodoState.OPEN],
        }


class Search(Page):
    template = "search"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        text, few = self.query("q").strip(), self.most(20)
        operations = runtime.overview.find(Criteria(prefix=text or None), few)
        return {
            "text": text,
            "operations": operations,
            "todos": runtime.pipelines.inspection.summaries(search=text or None, limit=few),
            "page_size": few,
        }


class OperationList(Page):
    template = section = "operations"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        size, after = self.most(_PAGE), self.query("after") or None
        operations = runtime.overview.find(criteria_of(self), size, after)
        return {
            "operations": operations,
            "filters": {name: self.query(name) for name in FILTERS},
            "states": list(State),
            "page_size": size,
        }


class OperationPage(Page):
    template, section = "operation", "operations"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        history = runtime.overview.history(self.query("key"))
        is_moving = history.operation.state in _MOVING
        # Until a worker has claimed it, only its task says that it is a workflow.
        definition = getattr(runtime.app.tasks.get(history.operation.task), "_definition", None)
        is_workflow = history.workflow or (definition and definition.policy.effect is Effect.STEPS)
        return {
            "history": history,
            "operation": history.operation,
            "workflow": history.workflow,
            "can_signal": is_workflow and "signal" in history.actions,
            "is_moving": is_moving,
        }


class TaskList(Page):
    template = section = "tasks"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        held = holds.find(runtime.database)
        ours = runtime.task_names()
        names = {ours.get(name, name) for name in (*ours, *runtime.overview.task_names())}
        paused = {it.name for it in held.tasks if it.reason is holds.Reason.PAUSED}
        users_first = sorted(names, key=lambda name: (name.startswith("onceproof."), name))
        return {"held": held, "names": users_first, "paused": paused}


class GroupList(Page):
    template = section = "groups"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        size, after = self.most(_PAGE), self.query("after") or None
        groups = runtime.overview.groups(size, after, unfinished=bool(self.query("unfinished")))
        return {"groups": groups, "page_size": size, "is_moving": any(map(_is_moving, groups))}


class GroupPage(Page):
    template, section = "group", "groups"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        group = runtime.overview.group(self.query("key"))
        then = runtime.operations.get(group.then_key) if group.then_key else None
        return {
            "group": group,
            "then": then,
            "waiting": runtime.overview.needing_a_person(group, _GLIMPSE),
            "is_moving": _is_moving(group) or (then and then.state in _MOVING),
        }


class ReviewList(Page):
    template = section = "reviews"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        size, after = self.most(_PAGE), self.query("after") or None
        return {"reviews": runtime.overview.reviews(limit=size, after=after), "page_size": size}


class TodoList(Page):
    template = section = "todos"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        size = self.most(_PAGE)
        todos = runtime.pipelines.inspection.summaries(
            self.query("state") or None,
            limit=size,
            after=self.query("after") or None,
            search=self.query("q") or None,
        )
        counts = _todo_counts(runtime)
        return {"todos": todos, "counts": counts, "states": list(TodoState), "page_size": size}


class TodoPage(Page):
    template, section = "todo", "todos"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        inspection = runtime.pipelines.inspection
        todo, number = inspection.summary(self.query("key")), self.query("run")
        runs = [run for run in todo.runs if number in ("", str(run.number))]
        if number and not runs:
            raise NotFound(f"The todo {todo.key!r} has no run {number!r}.")
        steps = inspection.steps(runs[-1].id) if runs else []
        reviews = runtime.overview.review_history(todo.key)
        return {
            "todo": todo,
            "holdup": inspection.holdup(todo.key),
            "is_moving": todo.state is TodoState.RUNNING and not number,
            "run": runs[-1] if runs else None,
            "steps": steps,
            "stages": _stages(steps),
            "reviews": [review for review in reviews if review.kind == "todo"],
        }


def _is_moving(group: Group) -> bool:
    is_about_to_fire = group.closed and group.ended == group.total and not group.then_key
    return is_about_to_fire or any(group.counts[state] for state in _MOVING)


def _todo_counts(runtime: "Runtime") -> Counter[str]:
    counts: Counter[str] = Counter()
    for (_, state), number in runtime.pipelines.inspection.counts().items():
        counts[state] += number
    return counts


def _stages(steps: list[StepView]) -> list[list[StepView]]:
    """The steps from left to right. Workers and the baseline run side by side."""

    def place(step: StepView) -> tuple[int, int]:
        role = Role.of(step.name)
        return step.round, list(Role).index(Role.WORKER if role is Role.BASELINE else role)

    return [list(stage) for _, stage in groupby(sorted(steps, key=place), place)]


ROUTES = {
    "": Attention,
    "/search": Search,
    "/operations": OperationList,
    "/operation": OperationPage,
    "/tasks": TaskList,
    "/groups": GroupList,
    "/group": GroupPage,
    "/reviews": ReviewList,
    "/todos": TodoList,
    "/todo": TodoPage,
}
