"""The requests that change one thing. Each names the version that its person was looking at."""

import json
import secrets
from collections.abc import Hashable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from ...jobs.admin import as_seen, holds
from ...jobs.admin.as_seen import Seen
from ...jobs.admin.ask_reconcile import ask_reconcile
from ...jobs.base.redaction import redact
from ...jobs.errors import InvalidCall, OnceproofError, Unavailable
from . import seen, wording
from .handler import TabHandler, problem_of
from .pages import OperationPage, Page, TaskList, TodoPage
from .wording import ACTIONS

if TYPE_CHECKING:
    from ..runtime import Runtime

IN_DOUBT = "It is not known whether your change was made, or still will be. Look before you retry."


class Question(NamedTuple):
    """Asked before a change that cannot be taken back."""

    title: str
    facts: list[tuple[str, str]]
    consequence: str
    button: str


def has_reconcile(runtime: "Runtime", task: str) -> bool:
    definition = runtime.definition_of(task)
    return definition is not None and definition.policy.reconciles


class Form(TabHandler):
    SUPPORTED_METHODS = ("POST",)

    def choice(self, *allowed: str) -> str:
        if (action := self.field("action")) not in allowed:
            raise InvalidCall(f"Choose one of: {', '.join(allowed)}.")
        return action

    def seen(self, runtime: "Runtime") -> list[Seen]:
        return seen.load(self.get_body_arguments("seen"), runtime.settings.max_page)

    def identity(self) -> Hashable:
        """The same only if the very same form is sent again."""
        form_id = self.field("form") or secrets.token_hex()
        return form_id, self.person, self.request.uri, sha256(self.request.body).digest()

    def settle(self, runtime: "Runtime", one: Seen, action: str, result: object = None) -> None:
        operation = seen.recall(one, runtime.operations)
        if action == "retry":
            runtime.operations.retry(operation, self.person)
        elif action == "cancel":
            with as_seen.unchanged_operation(runtime.database, one) as session:
                runtime.operations.cancel(one.key, self.person, session=session)
        elif action == "reconcile":
            has_one = has_reconcile(runtime, operation.task)
            ask_reconcile(runtime.database, one.key, self.person, task_has_one=has_one)
        else:
            runtime.operations.resolve(operation, action, self.person, result)


class FormOnPage(Form, Page):
    async def refuse(self, error: OnceproofError) -> None:
        """Shows the form's own page as it is now, with the reason and with what was typed."""
        status, title = problem_of(error)
        message = redact(str(error))
        try:
            values = None if isinstance(error, Unavailable) else await self.fetch(self.read)
        except OnceproofError:
            values = None
        if values is None:
            self.show_problem(status, title, message)
        else:
            self.set_status(status)
            self.show_page(values, refusal=message)


class Change(FormOnPage):
    """Changes one thing, and then shows it."""

    async def post(self) -> None:
        form = self.identity()
        job = self.desk.once(form, lambda: self.desk.start(self.apply))
        try:
            question = await self.desk.result(job, longest=30)
        except OnceproofError as error:
            self.desk.forget(form)
            if isinstance(error, Unavailable):
                outcome = "Nothing was changed." if job.cancelled() else IN_DOUBT
                error = Unavailable(f"{error}\n{outcome}")
            await self.refuse(error)
            return
        if question:
            self.desk.forget(form)
            self.show("question", question=question, back=self.way_back(), fields=self._fields())
        else:
            self.redirect(self.way_back(), status=303)

    def apply(self, runtime: "Runtime") -> Question | None:
        """Changes nothing if it returns a question."""
        raise NotImplementedError

    @property
    def is_confirmed(self) -> bool:
        return bool(self.field("confirmed"))

    def _fields(self) -> dict[str, str]:
        return {name: self.field(name) for name in ("action", "seen", "version")}


class OperationChange(Change, OperationPage):
    def apply(self, runtime: "Runtime") -> Question | None:
        action, one = self.choice(*ACTIONS), self.seen(runtime)[0]
        if action == "cancel":
            operation = seen.recall(one, runtime.operations)
            [case] = runtime.overview.cases([operation])
            if "cancel" not in case.actions:
                usual = f"{one.key!r} is {operation.state}, and there is nothing to cancel."
                raise InvalidCall(case.objection("cancel") or usual)
            if not self.is_confirmed:
                facts = [("Task", operation.task), ("State", wording.label(operation.state))]
                label, consequence = wording.cancelling(case)
                return Question(f"Cancel {one.key}?", facts, consequence, label)
        self.settle(runtime, one, action, self._result())
        return None

    def _result(self) -> Any:
        try:
            return json.loads(self.field("result") or "null", parse_constant=int)
        except (ValueError, RecursionError):
            raise InvalidCall('The result must be JSON, such as {"id": 7} or "text".') from None


class ReviewChange(Change):
    def apply(self, runtime: "Runtime") -> Question | None:
        action, version = self.choice("approve", "deny", "revise"), self.field("version")
        if not (version.isascii() and version.isdigit() and len(version) < 10):
            raise InvalidCall("The form names no version. Load the page again.")
        key, reason = self.query("key"), self.field("reason")
        if action == "revise" and not reason.strip():
            raise InvalidCall("Say in the note what the next version should change.")
        review = as_seen.open_review(runtime.database, key, int(version))
        if action == "deny" and not self.is_confirmed:
            return Question(
                f"Deny version {version} of {key}?",
                [("To approve", wording.gist(review, 500))],
                "It ends denied, for good, and its key stays used.",
                f"Deny version {version}",
            )
        reviews = runtime.reviews
        decide = {"approve": reviews.approve, "deny": reviews.deny, "revise": reviews.revise}
        decide[action](key, int(version), self.person, reason)
        return None


class CallReview(ReviewChange, OperationPage):
    pass


class PlanReview(ReviewChange, TodoPage):
    pass


class TodoChange(Change, TodoPage):
    def apply(self, runtime: "Runtime") -> Question | None:
        action, key = self.choice("start", "cancel"), self.query("key")
        todo = runtime.pipelines.inspection.summary(key)
        with as_seen.unchanged_todo(runtime.database, key, self.field("version")) as session:
            if action == "start":
                runtime.pipelines.todos.start(key, session=session)
            elif self.is_confirmed:
                runtime.pipelines.todos.cancel(key, self.person, session=session)
            else:
                return Question(
                    f"Cancel the todo {key}?",
                    [("Title", wording.excerpt(todo.title)), ("State", wording.label(todo.state))],
                    "It ends cancelled, for good, and so do todos that wait for it. Its commands "
                    "are stopped, but what they have done, or have begun to land, is not undone.",
                    "Cancel todo",
                )
        return None


class Rejudging(Change, TodoPage):
    """The library refuses it if the follow-up has been taken up, and a failed todo is final."""

    def apply(self, runtime: "Runtime") -> None:
        names = [name.strip() for name in self.field("may_break").split("\n") if name.strip()]
        proof = self.field("proof") or None
        runtime.pipelines.todos.rejudge(self.query("key"), self.person, names, proof)


class TaskChange(Change, TaskList):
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


ROUTES = {
    "/operation/change": OperationChange,
    "/operation/review": CallReview,
    "/task/change": TaskChange,
    "/todo/change": TodoChange,
    "/todo/rejudge": Rejudging,
    "/todo/review": PlanReview,
}
