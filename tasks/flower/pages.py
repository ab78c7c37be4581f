"""The pages that only read."""

from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...jobs.admin import holds
from ...jobs.admin.as_seen import version_of
from ...jobs.admin.diffs import by_file
from ...jobs.admin.overview import Criteria
from ...jobs.admin.todos import StepView
from ...jobs.definitions.policy import Effect
from ...jobs.errors import NotFound
from ...jobs.pipelines.evidence import Role
from ...jobs.pipelines.values import TodoState
from ...jobs.snapshots import Group
from ...models.reviews import ReviewRecord
from ...models.states import State
from .handler import TabHandler

if TYPE_CHECKING:
    from ..runtime import Runtime

_PAGE = 50
_GLIMPSE = 8
_CAUSES = 30
_MOVING = (State.PENDING, State.RUNNING)
FILTERS = ("prefix", "state", "task", "error", "group")
_PARAMETERS = (*FILTERS, "key", "q", "run", "after", "unfinished", "period")


def criteria_of(handler: TabHandler) -> Criteria:
    given: dict[str, Any] = {name: handler.query(name) or None for name in FILTERS}
    return Criteria(**given)


class Page(TabHandler):
    """While what it has read `is_moving`, the browser keeps it up to date."""

    template: str

    async def get(self) -> None:
        self.show_page(await self.off_the_loop(self.read))

    def show_page(self, values: dict[str, Any], refusal: str | None = None) -> None:
        live = self.way_back() if values.get("is_moving") else None
        self.show(self.template, live=live, refusal=refusal, **values)

    def way_back(self) -> str:
        path = next(path for path, page in ROUTES.items() if isinstance(self, page))
        asked = (name for name in _PARAMETERS if name in self.request.query_arguments)
        return self.link(path, **{name: self.query(name) for name in asked})

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        raise NotImplementedError

    def most(self, wanted: int) -> int:
        return min(wanted, self.services.settings.max_page)


class Attention(Page):
    template = section = "attention"
    subject = "what needs a person"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        overview, todos = runtime.overview, runtime.pipelines.inspection
        few = self.most(_GLIMPSE + 1)  # the last one only says that there are more
        reviews = overview.reviews(limit=few)
        # A failed todo needs a person until its follow-up is started or cancelled.
        follow_ups = todos.summaries(TodoState.OPEN, limit=few)
        return {
            "status": overview.status(),
            "causes": overview.causes(State.OUTCOME_UNKNOWN, _CAUSES + 1),
            "most_causes": _CAUSES,
            "reviews": reviews,
            "titles": _titles(runtime, reviews),
            "todos": [todos.summary(todo.follows or todo.key) for todo in follow_ups],
            "groups": overview.groups(few, unfinished=True),
            "glimpse": max(few - 1, 1),
            "open_todos": _todo_counts(runtime)[TodoState.OPEN],
        }


class Search(Page):
    template, subject = "search", "what matches"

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
    subject = "which operations match"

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
    subject = "this operation's state"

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
        reviews = runtime.overview.reviews(limit=size, after=after)
        return {"reviews": reviews, "titles": _titles(runtime, reviews), "page_size": size}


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
    subject = "this todo's state"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        inspection = runtime.pipelines.inspection
        todo, number = inspection.summary(self.query("key")), self.query("run")
        runs = [run for run in todo.runs if number in ("", str(run.number))]
        if number and not runs:
            raise NotFound(f"The todo {todo.key!r} has no run {number!r}.")
        steps = inspection.steps(runs[-1].id) if runs else []
        work = [step.evidence for step in steps if step.evidence and step.evidence.changes]
        running = [step for step in steps if step.state == "running"]
        reviews = runtime.overview.review_history(todo.key)
        return {
            "todo": todo,
            "holdup": inspection.holdup(todo.key),
            "follow_up": todo.follow_up and inspection.summary(todo.follow_up),
            "version_of": version_of,
            "files": by_file(work[-1]) if work else [],
            "is_moving": todo.state is TodoState.RUNNING or bool(running),
            "outputs": {
                step.key: inspection.last_output(runs[-1].id, step.name)
                for step in steps
                if step.state in ("running", "stopped")
            },
            "run": runs[-1] if runs else None,
            "steps": steps,
            "stages": _stages(steps),
            "reviews": [review for review in reviews if review.kind == "todo"],
        }


def _is_moving(group: Group) -> bool:
    is_about_to_fire = group.closed and group.ended == group.total and not group.then_key
    return is_about_to_fire or any(group.counts[state] for state in _MOVING)


def _titles(runtime: "Runtime", reviews: list[ReviewRecord]) -> dict[str, str]:
    return runtime.pipelines.inspection.titles([it.key for it in reviews if it.kind == "todo"])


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
