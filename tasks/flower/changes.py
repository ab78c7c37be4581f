"""The requests that change something. Each names the version that its person was looking at."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from ...jobs.admin.ask_reconcile import ask_reconcile
from ...jobs.errors import InvalidCall, NotFound, StaleDecision, Unavailable
from . import seen
from .handler import TabHandler
from .pages import criteria_of
from .seen import Seen
from .wording import ACTIONS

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
        elif action == "reconcile":
            definition = getattr(runtime.app.tasks.get(operation.task), "_definition", None)
            has_one = definition is not None and definition.policy.reconciles
            ask_reconcile(runtime.database, one.key, self.person, task_has_one=has_one)
        else:
            runtime.operations.resolve(operation, action, self.person, result)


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
        action = self.choice(*ACTIONS, "cancel")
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


class BulkQuestion(Form):
    """Shows what a change in bulk would touch, and fixes that set. It changes nothing."""

    async def post(self) -> None:
        self.show("bulk_question", **await self.off_the_loop(self._gather))

    def _gather(self, runtime: "Runtime") -> dict[str, Any]:
        criteria, most = criteria_of(self), runtime.settings.max_page
        actions = [name for name, action in ACTIONS.items() if action.state == criteria.state]
        if not actions:
            raise InvalidCall("Only unknown and failed operations can be changed in bulk.")
        if self.field("scope") == "all":
            operations = runtime.overview.find(criteria, most)
        else:
            operations = [one.recall(runtime.operations) for one in self.seen(runtime)]
        if not operations:
            raise StaleDecision("No operation matches any more.")
        return {
            "operations": operations,
            "seen": seen.dump(operations),
            "tasks": Counter(operation.task for operation in operations).most_common(),
            "actions": actions,
            "may_be_more": len(operations) == most,
        }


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
    "/todo/change": TodoChange,
    "/todo/review": PlanChange,
}
