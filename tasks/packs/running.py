"""In the pool: runs a pack's members one after another, each through Celery's own tracer."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

from celery import current_app, signals
from celery.app import trace
from celery.exceptions import Reject

from ...jobs.execution.pack import Member, Pack
from ...jobs.execution.sharing_pack import SharingPack, may_share_commits
from ...models.payload import Payload
from .. import hooks
from ..messages.envelope import KEY_HEADER
from ..messages.notes import PROPERTY
from ..patches.receivers import has_apps_receivers
from ..services import services_of
from ..task import OnceTask, definition_of
from ..worker.calls import current_pack
from .journal import Outcome, error_in

_HOOKS_AFTER_A_RECEIPT = ("on_success", "after_return")


class Call(NamedTuple):
    """What Celery gives its tracer."""

    task: str
    task_id: str
    request: dict[str, Any]
    body: Any
    content_type: str
    content_encoding: str


class Budget(NamedTuple):
    seconds: float  # within which a member must begin
    overruns: int  # that are forgiven
    is_strict: bool  # the pool's time limits count from the pack's start, so an overrun ends it


class Ending(NamedTuple):
    begun: int
    unreported: Outcome | None  # of the last that began
    overruns: int  # that are left


class Report(Protocol):
    @property
    def is_closed(self) -> bool: ...

    def begin(self, place: int) -> bool: ...

    def note_unentered(self, place: int | None) -> None: ...

    def end(self, outcome: Outcome, unwritten: Payload | None) -> bool: ...


def run_members(calls: Sequence[Call], token: str, budget: Budget, report: Report) -> Ending:
    app = current_app._get_current_object()  # noqa: SLF001
    task, guard = app.tasks[calls[0].task], services_of(app).runtime.guard
    tracer = trace.fast_trace_task if app.use_fast_trace_task else trace.trace_task_ret
    deadline, overruns = time.monotonic() + budget.seconds, budget.overruns
    margin = budget.seconds / 2 if budget.is_strict else 0.0  # for the answer of the one before
    # A hook may take long, or kill its process. The next member must not be claimed before it.
    has_hooks = any(hooks.has_own(task, hook) for hook in _HOOKS_AFTER_A_RECEIPT)
    may_trail = not (has_hooks or _runs_code_between_bodies(task))
    shares = (
        may_trail and may_share_commits(definition_of(task)) and _all_ignore_results(task, calls)
    )
    members = [_member(call) for call in calls]
    pack = (SharingPack if shares else Pack)(
        guard.attempts,
        guard.claims,
        guard.heartbeats.get(),
        definition_of(task),
        members,
        token,
        lambda: not (has_hooks or report.is_closed or time.monotonic() > deadline - margin),
        may_trail=may_trail,
        before_body=partial(report.note_unentered, None),
    )
    reset = current_pack.set(pack)
    try:
        with closing(pack):
            for place, call in enumerate(calls):
                is_late = place > 0 and time.monotonic() > deadline
                if is_late and (budget.is_strict or pack.claims_ahead != 1):
                    deadline, overruns = time.monotonic() + budget.seconds, overruns - 1
                    if budget.is_strict or overruns < 0:
                        # A claim that goes back takes its message with it.
                        return Ending(place, None, -1 if pack.claims_ahead else overruns)
                if pack.has_claimed_ahead(members[place].key):
                    report.note_unentered(place)
                if not report.begin(place):
                    return Ending(place, None, -1)
                outcome = tracer(*call)
                is_rejected = isinstance(error_in(outcome), Reject)  # as the rest would be
                if is_rejected or not report.end(
                    outcome, pack.unwritten_receipt(members[place].key)
                ):
                    stops = is_rejected or pack.claims_ahead
                    return Ending(place + 1, outcome, -1 if stops else overruns)
        return Ending(len(calls), None, overruns)
    finally:
        current_pack.reset(reset)


def _runs_code_between_bodies(task: OnceTask) -> bool:
    """Such code must find the receipt committed, and the result stored."""
    around_a_task = signals.task_prerun, signals.task_success, signals.task_postrun
    return type(task).__call__ is not OnceTask.__call__ or any(
        has_apps_receivers(signal, task) for signal in around_a_task
    )


def _all_ignore_results(task: OnceTask, calls: Sequence[Call]) -> bool:
    asked = {call.request.get("ignore_result") for call in calls}
    return all(task.ignore_result if it is None else it for it in asked)


def _member(call: Call) -> Member:
    request = call.request
    is_withdrawn = "withdrawn" in request["properties"][PROPERTY]
    return Member(
        request[KEY_HEADER], call.task_id, request["args"], request["kwargs"], is_withdrawn
    )
