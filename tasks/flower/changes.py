"""The requests that change something. Each names the version that its person was looking at."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from ...jobs.admin import holds
from ...jobs.admin.ask_reconcile import ask_reconcile
from ...jobs.admin.choices import Case
from ...jobs.errors import InvalidCall, NotFound, StaleDecision, Unavailable
from ...jobs.snapshots import Operation
from . import seen
from .handler import TabHandler
from .pages import criteria_of
from .seen import Seen
from .wording import ACTIONS, choices

if TYPE_CHECKING:
    from ..runtime import Runtime


class Form(TabHandler):
    section = "operations"

    def field(self, name: str) -> str:
        return str(self.get_body_argument(name, "")).replace("\r\n", "\n")

    def choice(self, *allowed: str) -> str:
        if (action := self.field("action")) not in allowed:
            raise InvalidCall(f"Choose one of: {', '.join(allowed)}.")
        return action

    def seen(self, runtime: "Runtime") -> list[Seen]:
        return seen.load(self.get_body_arguments("seen"), runtime.settings.max_page)

    def settle(self, runtime: "Runtime", one: Seen, action: str, result: object = None) -> None:
        operation = one.recall(runtime.operations)
        if action == "retry":
            runtime.operations.retry(operation, self.person)
        elif action == "cancel":
            self._undo(runtime, one, operation)
        elif action == "reconcile":
            definition = getattr(runtime.app.tasks.get(operation.task), "_definition", None)
            has_one = definition is not None and definition.policy.reconciles
            ask_reconcile(runtime.database, one.key, self.person, task_has_one=has_one)
        else:
            runtime.operations.resolve(operation, action, self.person, result)

    def _undo(self, runtime: "Runtime", one: Seen, operation: Operation) -> None:
        """In bulk, cancelling is for failed workflows. One that has been retried must go on."""
        for case in runtime.overview.cases([operation]):
            if (case.record.task_id, case.record.revision) != (one.task_id, one.revision):
                raise StaleDecision(f"{one.key!r} has changed since you looked at it.")
            if "cancel" not in case.actions:
                raise InvalidCall(f"{one.key!r} is no failed workflow with steps to undo.")
        runtime.operations.cancel(one.key, self.person)


class Change(Form):
    """Changes one thing, and then shows it."""

    page = "/operation"

    async def post(self) -> None:
        await self.off_the_loop(self.apply)
        self.redirect(self.way_back(), status=303)

    def apply(self, runtime: "Runtime") -> None:
        raise NotImplementedError

    def way_back(self) -> str:
        return self.link(self.page, key=self.query("key"))


class OperationChange(Change):
    def apply(self, runtime: "Runtime") -> None:
        action = self.choice(*ACTIONS)
        if action == "cancel":
            runtime.operations.cancel(self.query("key"), self.person)
        else:
            self.settle(runtime, self.seen(runtime)[0], action, self._result())

    def _result(self) -> object:
        try:
            return json.loads(self.field("result") or "null")
        except (ValueError, RecursionError):
            raise InvalidCall('The result must be JSON, such as {"id": 7} or "text".') from None


class ReviewChange(Change):
    def apply(self, runtime: "Runtime") -> None:
        action, version = self.choice("approve", "deny", "revise"), self.field("version")
        if not (version.isascii() and version.isdigit() and len(version) < 10):
            raise InvalidCall("The form names no version. Load the page again.")
        decision = self.query("key"), int(version), self.person
        if action == "approve":
            runtime.reviews.approve(*decision)
        elif action == "deny":
            runtime.reviews.deny(*decision, self.field("reason"))
        else:
            runtime.reviews.revise(*decision, self.field("reason"))


class PlanChange(ReviewChange):
    page, section = "/todo", "todos"


class TodoChange(Change):
    page, section = "/todo", "todos"

    def apply(self, runtime: "Runtime") -> None:
        if self.choice("start", "cancel") == "start":
            runtime.pipelines.todos.start(self.query("key"))
        else:
            runtime.pipelines.todos.cancel(self.query("key"), self.person)


class TaskChange(Change):
    section = "tasks"

    def apply(self, runtime: "Runtime") -> None:
        action = self.choice("pause", "resume")
        task = holds.guarded_name(runtime.database, self.query("name"), runtime.task_names())
        if action == "pause":
            runtime.operations.pause(task, self.person)
            return
        held = holds.of_task(runtime.database, task)
        holds.refuse_unseen(held, self.get_body_arguments("seen"))
        if any(it.reason is holds.Reason.RESTORE for it in held) and not self.field("consent"):
            raise InvalidCall(f"{holds.RESTORE_WARNING} Then tick the box.")
        runtime.operations.resume(task, self.person)

    def way_back(self) -> str:
        return self.link("/tasks")


class BulkQuestion(Form):
    """Shows what a change in bulk would touch, and fixes that set. It changes nothing."""

    async def post(self) -> None:
        self.show("bulk_question", **await self.off_the_loop(self._gather))

    def _gather(self, runtime: "Runtime") -> dict[str, Any]:
        criteria, most = criteria_of(self), runtime.settings.max_page
        usual = [name for name, it in ACTIONS.items() if it.state and it.state == criteria.state]
        if not usual:
            raise InvalidCall("Only unknown and failed operations can be changed in bulk.")
        if self.field("scope") == "all":
            operations = runtime.overview.find(criteria, most)
        else:
            operations = [one.recall(runtime.operations) for one in self.seen(runtime)]
        if not operations:
            raise StaleDecision("No operation matches any more.")
        cases = list(runtime.overview.cases(operations))
        return {
            "operations": operations,
            "seen": seen.dump(operations),
            "tasks": Counter(operation.task for operation in operations).most_common(),
            "actions": _offered(usual, cases),
            "choices": choices(cases),
            "may_be_more": len(operations) == most,
        }


def _offered(usual: list[str], cases: list[Case]) -> list[str]:
    """Workflows and their undos allow more than their state usually does, or less."""
    allowed = {action for case in cases for action in case.actions}
    is_special = all(case.choices or case.unsettled for case in cases)
    offered = allowed if is_special else {*usual, *allowed}
    if not (actions := [name for name in ACTIONS if name in offered]):
        objections = (case.objection("run_again") for case in cases)
        raise InvalidCall(next(filter(None, objections), "None of these can be changed."))
    return [name for name in actions if name in usual or name != "run_again"]


class BulkChange(Form):
    async def post(self) -> None:
        self.show("bulk_report", **await self.off_the_loop(self._apply))

    def _apply(self, runtime: "Runtime") -> dict[str, Any]:
        action, chosen = self.choice(*ACTIONS), self.seen(runtime)
        changed, refused, outage = 0, [], None
        for one in chosen:
            try:
                self.settle(runtime, one, action)
                changed += 1
            except (InvalidCall, NotFound, StaleDecision) as error:
                refused.append((one.key, str(error)))
            except Unavailable as error:
                outage = f"It stopped at {one.key!r}. {error}"
                break
        return {
            "action": ACTIONS[action],
            "chosen": len(chosen),
            "changed": changed,
            "refused": refused,
            "outage": outage,
        }


ROUTES = {
    "/operation/change": OperationChange,
    "/operation/review": ReviewChange,
    "/operations/ask": BulkQuestion,
    "/operations/change": BulkChange,
    "/task/change": TaskChange,
    "/todo/change": TodoChange,
    "/todo/review": PlanChange,
}
