"""The form that sends a signal. It has a page of its own."""

import json
from typing import TYPE_CHECKING, Any

from ...jobs.admin.signalling import Sent, send_signal
from ...jobs.base.redaction import redact
from ...jobs.errors import InvalidCall, OnceproofError, StaleDecision, Unavailable
from .changes import IN_DOUBT
from .handler import TabHandler, problem_of

if TYPE_CHECKING:
    from ..runtime import Runtime

_ANSWERS = {"delivered": (200, "success"), "repeated": (200, "info"), "late": (409, "danger")}


class SignalForm(TabHandler):
    section, subject = "operations", "this workflow"

    async def get(self) -> None:
        awaited = await self.off_the_loop(self._awaited)
        name = self.query("name") or next(iter(awaited), "")
        self.show("signal", message=None, has_fields=True, awaited=awaited, name=name, data="")

    async def post(self) -> None:
        try:
            sent = await self.fetch(self._send)
            (status, level), message = _ANSWERS[sent.outcome], sent.message
        except OnceproofError as error:
            status, level, message = problem_of(error)[0], "danger", redact(str(error))
            message += f" {IN_DOUBT}" * isinstance(error, Unavailable)
        self.set_status(status)
        typed = {"name": self.field("name"), "data": self.field("data")}
        is_refused = status != 200
        self.show(
            "signal", message=message, level=level, has_fields=is_refused, awaited=[], **typed
        )

    def way_back(self) -> str:
        return self.link("/operation", key=self.query("key"))

    def _awaited(self, runtime: "Runtime") -> list[str]:
        history = runtime.overview.history(self.query("key"))
        if "signal" not in history.actions:
            raise StaleDecision(
                f"{history.operation.key!r} takes no signal. Only a workflow does, until it has "
                "ended or is being undone."
            )
        return history.workflow.awaited_signals if history.workflow else []

    def _send(self, runtime: "Runtime") -> Sent:
        signal = self.query("key"), self.field("name"), self._data()
        return send_signal(runtime.database, runtime.operations, *signal, self.person, self.clock)

    def _data(self) -> Any:
        try:
            return json.loads(self.field("data") or "null", parse_constant=int)
        except (ValueError, RecursionError):
            raise InvalidCall('The data must be JSON, such as {"id": 7} or "text".') from None


ROUTES = {"/operation/signal": SignalForm}
