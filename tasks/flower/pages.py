"""The pages that only read."""

from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...config.pipeline_file import ProofKind
from ...jobs.admin import attempts, holds
from ...jobs.admin.as_seen import version_of
from ...jobs.admin.diffs import by_file
from ...jobs.admin.doctor import explained
from ...jobs.admin.overview import Criteria
from ...jobs.admin.step_states import further_checks
from ...jobs.admin.todos import StepView
from ...jobs.admin.trends import WINDOWS
from ...jobs.base.redaction import redact
from ...jobs.definitions.policy import Effect
from ...jobs.errors import NotFound
from ...jobs.pipelines.evidence import Role
from ...jobs.pipelines.flow.unserved import explain
from ...jobs.pipelines.values import TodoState
from ...jobs.snapshots import Group
from ...models.pipelines.runs import turned_away
from ...models.reviews import ReviewRecord
from ...models.states import State
from . import charts
from .handler import TabHandler

if TYPE_CHECKING:
    from ..runtime import Runtime

_PAGE = 50
_GLIMPSE = 8
_CAUSES = 30
_FOUND = 20
_MOVING = (State.PENDING, State.RUNNING)
FILTERS = ("text", "prefix", "state", "task", "error_type", "error", "group")
_NO_ERROR = "(none)"  # as a type of error, since an empty filter is no filter
_PARAMETERS = (*FILTERS, "key", "q", "run", "after", "unfinished", "window")


def criteria_of(handler: TabHandler) -> Criteria:
    given: dict[str, Any] = {name: handler.query(name) or None for name in FILTERS}
    if given["error_type"] == _NO_ERROR:
        given["error_type"] = ""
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
        to_follow_up, failed = todos.to_follow_up(few)
        status = overview.status()
        return {
            "status": status,
            "unserved": [
                *((redact(explained(it)), "/operation", it.example_key) for it in status.stuck),
                *((str(explain(it)), "/todo", it.todo_key) for it in turned_away(runtime.database)),
            ],
            "no_error": _NO_ERROR,
            "causes": overview.causes(State.OUTCOME_UNKNOWN, _CAUSES + 1),
            "most_causes": _CAUSES,
            "reviews": reviews,
            "titles": _titles(runtime, reviews),
            "todos": failed,
            "groups": overview.groups(few, unfinished=True),
            "glimpse": max(few - 1, 1),
            "to_follow_up": to_follow_up,
        }


class Search(Page):
    template, subject = "search", "what matches"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        text, few = self.query("q").strip(), self.most(_FOUND + 1)
        inspection = runtime.pipelines.inspection
        return {
            "text": text,
            "operations": runtime.overview.search(text, few),
            "todos": inspection.summaries(search=text, limit=few) if text else [],
            "shown": max(few - 1, 1),
        }


class OperationList(Page):
    template = section = "operations"
    subject = "which operations match"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        size, after = self.most(_PAGE), self.query("after") or None
        operations = runtime.overview.find(criteria := criteria_of(self), size, after)
        is_for_bulk = criteria.state in (State.OUTCOME_UNKNOWN, State.FAILED)
        return {
            "total": runtime.overview.count(criteria) if is_for_bulk else None,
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
            "is_held": history.operation.state is State.PENDING
            and bool(holds.of_task(runtime.database, history.operation.task)),
            "title_of": attempts.title,
            "outcome_of": attempts.outcome,
            "attempts": runtime.overview.attempts_with_steps(history),
            "can_signal": is_workflow and "signal" in history.actions,
            "is_moving": is_moving,
        }


class TaskList(Page):
    template = section = "tasks"

    def read(self, runtime: "Runtime") -> dict[str, Any]:
        held = holds.find(runtime.database)
        ours = runtime.task_names()
        paused = {it.name for it in held.tasks if it.reason is holds.Reason.PAUSED}
        # Every app has Onceproof's own tasks, and most never call one.
        theirs = (name for name in ours if not name.startswith("onceproof."))
        names = {ours.get(name, name) for name in (*theirs, *runtime.overview.task_names())}
        trends = runtime.overview.trends(self.query("window") or "hour")
        active = {trend.task: trend for trend in trends.tasks}
        in_order = sorted(
            names | set(active), key=lambda it: (it.startswith("onceproof."), it not in active, it)
        )
        return {
            "held": held,
            "paused": paused,
            "tasks": [(name, active.get(name)) for name in in_order],
            "trends": trends,
            "windows": WINDOWS,
            "charts": charts,
        }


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
        inspection, size = runtime.pipelines.inspection, self.most(_PAGE)
        state, after, text = (self.query(name) or None for name in ("state", "after", "q"))
        if state == "to_follow_up":
            _, todos = inspection.to_follow_up(size, after)
        else:
            todos = inspection.summaries(state, limit=size, after=after, search=text)
        counts = Counter(to_follow_up=inspection.to_follow_up(0)[0])
        for (_, its_state), number in inspection.counts().items():
            counts[its_state] += number
        states = [*TodoState, "to_follow_up"]
        return {"todos": todos, "counts": counts, "states": states, "page_size": size}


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
            "waits": _waits(runtime, steps),
            "version_of": version_of,
            "further_checks": further_checks,
            "proofs": list(ProofKind),
            "files": by_file(work[-1]) if work else [],
            "is_moving": todo.state is TodoState.RUNNING or bool(running or todo.waits_for),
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


def _waits(runtime: "Runtime", steps: list[StepView]) -> dict[str, str]:
    """Of the steps that have been sent, and have not begun."""
    sent = {it.name: runtime.operations.get(it.key) for it in steps if it.state == "waiting"}
    return {name: it.waits_for for name, it in sent.items() if it and it.waits_for}


def _titles(runtime: "Runtime", reviews: list[ReviewRecord]) -> dict[str, str]:
    return runtime.pipelines.inspection.titles([it.key for it in reviews if it.kind == "todo"])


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
