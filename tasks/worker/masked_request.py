"""What a worker tells its log, its events and `celery inspect` about a guarded message.

The sender may have lacked the task's code, so the worker, which has it, masks the arguments.
"""

from typing import Any

from ...jobs.base.masking import masked, masked_args, masked_repr, masked_result
from ...jobs.base.redaction import redact
from ...jobs.base.secret_shapes import may_hold_secret
from ..messages import secret_parameters
from ..patches.request import HookedRequest


class MaskedRequest(HookedRequest):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        headers, positions = self.request_dict, secret_parameters.positions(self.task)
        shown = headers.get("argsrepr"), headers.get("kwargsrepr")
        if not positions and _are_harmless(*shown):
            return
        self.show_args_as(self._masked("argsrepr", self.args, positions))
        self.show_kwargs_as(self._masked("kwargsrepr", self.kwargs, ()))

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002 - Celery's name
        if isinstance(result := fields.get("result"), str):
            secrets = secret_parameters.secrets_of(self.task, [self])
            fields["result"] = masked_result(result, secrets)
        super().send_event(type, **fields)

    def info(self, safe: bool = False) -> dict[str, Any]:
        """Flower shows this on a worker's page."""
        told: dict[str, Any] = super().info(safe)
        if isinstance(told["args"], list | tuple):
            told["args"] = masked_args(told["args"], secret_parameters.positions(self.task))
            told["kwargs"] = masked(told["kwargs"])
        return told

    def _masked(self, header: str, value: object, positions: Any) -> str:
        """From the sender's text, which may leave out more than we would."""
        text = self.request_dict.get(header)
        if not text or not isinstance(text, str):  # Celery would log the arguments themselves
            text = repr(value)[: self.app.amqp.argsrepr_maxsize]
        if "\\" in text:  # Celery does not escape these, so a string's end may be mistaken
            text = redact(text, secret_parameters.secrets_of(self.task, [self]))
        shown = self.request_dict[header] = masked_repr(text, positions)
        return shown


def _are_harmless(args: object, kwargs: object) -> bool:
    if not (args and kwargs and isinstance(args, str) and isinstance(kwargs, str)):
        return False
    return "\\" not in (both := args + kwargs) and not may_hold_secret(both)
