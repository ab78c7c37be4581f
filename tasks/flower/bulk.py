"""Changes in bulk: one page fixes and shows the selection, and the next changes just that."""

import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ...jobs.admin.as_seen import Seen
from ...jobs.admin.choices import Case
from ...jobs.admin.key_lists import named_in
from ...jobs.base.redaction import redact
from ...jobs.errors import InvalidCall, NotFound, OnceproofError, StaleDecision, Unavailable
from ...jobs.snapshots import Operation
from . import seen
from .changes import Form, FormOnPage, has_reconcile
from .handler import problem_of
from .pages import FILTERS, OperationList, criteria_of
from .wording import ACTIONS, choices

if TYPE_CHECKING:
    from ..runtime import Runtime


class BulkQuestion(FormOnPage, OperationList):
    """Shows what a change in bulk would touch, and fixes that set. It changes nothing."""

    async def post(self) -> None:
        try:
            self.show("bulk_question", **await self.fetch(self._gather))
        except OnceproofError as error:
            await self.refuse(error)

    def _gather(self, runtime: "Runtime") -> dict[str, Any]:
        state = criteria_of(self).state
        usual = [name for name, it in ACTIONS.items() if it.state and it.state == state]
        if not usual:
            raise InvalidCall("Only unknown and failed operations can be changed in bulk.")
        found, left_out = self._selected(runtime)
        cases = {case.record.key: case for case in runtime.overview.cases(found)}
        keys = {it.key for it in found if it.state == state}
        operations = []
        for it in found:
            steps = {step.key for step in cases[it.key].unsettled} if it.key in cases else set()
            if it.state != state:
                left_out[it.key] = f"It is {it.state}, and not {state}."
            elif steps and steps <= keys:
                left_out[it.key] = "It goes on by itself, once its steps below are settled."
            else:
                operations.append(it)
        if not operations:
            raise StaleDecision(next(iter(left_out.values()), "No operation matches any more."))
        chosen = [cases[it.key] for it in operations if it.key in cases]
        if not any(_may_be_reconciled(runtime, case) for case in chosen):
            usual = [name for name in usual if name != "reconcile"]
        return {
            "operations": operations,
            "left_out": left_out,
            "filters": {name: self.query(name) for name in FILTERS},
            "tasks": Counter(operation.task for operation in operations).most_common(),
            "actions": _offered(usual, chosen),
            "choices": choices(chosen),
            "may_be_more": self.field("scope") == "all" and len(found) == runtime.settings.max_page,
        }

    def _selected(self, runtime: "Runtime") -> tuple[list[Operation], dict[str, str]]:
        """And those that are left out, each with why."""
        scope, most = self.field("scope"), runtime.settings.max_page
        if scope == "all":
            return runtime.overview.find(criteria_of(self), most), {}
        if scope == "pasted":
            if len(self.field("keys").split("\n")) > most:
                raise InvalidCall(f"Paste at most {most:,} keys at a time.")
            return named_in(self.field("keys"), runtime.operations, runtime.overview), {}
        found, left_out = [], {}
        for one in self.seen(runtime):
            try:
                found.append(seen.recall(one, runtime.operations))
            except (NotFound, StaleDecision) as error:
                left_out[one.key] = str(error)
        return found, left_out


def _may_be_reconciled(runtime: "Runtime", case: Case) -> bool:
    """Its task may have been given a `reconcile` since the attempt."""
    return "reconcile" in case.actions or has_reconcile(runtime, case.record.task)


def _offered(usual: list[str], cases: list[Case]) -> list[str]:
    """Workflows and their undos allow more than their state usually does, or less."""
    allowed = {action for case in cases for action in case.actions}
    is_special = all(case.choices or case.unsettled for case in cases)
    offered = allowed if is_special else {*usual, *allowed}
    if not (actions := [name for name in ACTIONS if name in offered]):
        objections = (case.objection("run_again") for case in cases)
        raise InvalidCall(next(filter(None, objections), "None of these can be changed."))
    return [name for name in actions if name in usual or name != "run_again"]


@dataclass
class Tally:
    """Filled in by the thread that does the work, so that a report can say how far it has got."""

    changed: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    latest: str | None = None  # the key that was begun last
    stop: threading.Event = field(default_factory=threading.Event)


class BulkChange(Form):
    section = "operations"

    async def post(self) -> None:
        try:
            action = self.choice(*ACTIONS)
            chosen = seen.load(self.get_body_arguments("seen"), self.services.settings.max_page)
            job, tally = self.desk.once(self.identity(), partial(self._begin, action, chosen))
            outage = await self._outage(job, tally)
        except OnceproofError as error:
            self.show_problem(*problem_of(error), redact(str(error)))
            return
        latest, changed, refused = tally.latest, list(tally.changed), dict(tally.refused)
        self.show(
            "bulk_report",
            action=ACTIONS[action],
            chosen=len(chosen),
            changed=changed,
            left_out=refused,
            outage=outage,
            in_doubt=None if latest in (*changed, *refused) else latest,
            back=self.way_back(),
        )

    def way_back(self) -> str:
        return self.link("/operations", **{name: self.query(name) for name in FILTERS})

    def _begin(self, action: str, chosen: list[Seen]) -> tuple[Future[None], Tally]:
        tally = Tally()
        return self.desk.start(partial(self._apply, action, chosen, tally)), tally

    async def _outage(self, job: Future[None], tally: Tally) -> str | None:
        try:
            await self.desk.result(job)
        except Unavailable as error:
            tally.stop.set()
            return redact(str(error))
        return None

    def _apply(self, action: str, chosen: list[Seen], tally: Tally, runtime: "Runtime") -> None:
        for one in chosen:
            if tally.stop.is_set():
                raise Unavailable("Postgres did not answer.")
            tally.latest = one.key
            try:
                if action == "cancel":
                    _refuse_unless_undoable(runtime, one)
                self.settle(runtime, one, action)
                tally.changed.append(one.key)
            except (InvalidCall, NotFound, StaleDecision) as error:
                tally.refused[one.key] = str(error)


def _refuse_unless_undoable(runtime: "Runtime", one: Seen) -> None:
    """In bulk, cancelling is for failed workflows."""
    for case in runtime.overview.cases([seen.recall(one, runtime.operations)]):
        if "cancel" not in case.actions:
            raise InvalidCall(f"{one.key!r} is no failed workflow with steps to undo.")


ROUTES = {"/operations/ask": BulkQuestion, "/operations/change": BulkChange}
