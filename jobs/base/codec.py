"""Turning values into stored text and back, by the application's own serialisers."""

import json
from typing import Any, Protocol

from ...models.payload import Payload
from .text import describe

OMITTED = "onceproof_omitted"
REPLACED = "onceproof_replaced"
_OMITTED_TYPE = "application/x-onceproof-omitted"


class Codec(Protocol):
    def dump_result(self, value: object) -> Payload: ...

    def load_result(self, payload: Payload) -> Any: ...

    def load_arguments(self, body: Payload) -> tuple[list[Any], dict[str, Any]]: ...


def omitted(reason: str) -> Payload:
    """Stands in for a result that is not kept. It can be read whatever the app accepts."""
    return Payload(_OMITTED_TYPE, json.dumps({OMITTED: reason}))


def why_omitted(value: object) -> str | None:
    """None unless the value is what stands in for a result."""
    return str(value[OMITTED]) if type(value) is dict and value.keys() == {OMITTED} else None


def replaced(task_id: str) -> Payload:
    """The receipt of an operation that was replaced. The result will be Celery's, under its id."""
    return Payload(_OMITTED_TYPE, json.dumps({REPLACED: task_id}))


# How every such receipt begins.
REPLACED_PREFIX = Payload(_OMITTED_TYPE, f'{{"{REPLACED}"')


def is_replaced(content_type: str | None, text: str | None) -> bool:
    return content_type == _OMITTED_TYPE and REPLACED in json.loads(text or "{}")


class Receipts:
    """Results on their way into and out of the database. Neither direction can fail."""

    def __init__(self, codec: Codec, max_bytes: int) -> None:
        self.codec = codec
        self.max_bytes = max_bytes

    def pack(self, value: Any) -> tuple[Payload, Any]:
        """The receipt, and what the first caller gets."""
        try:
            payload = self.codec.dump_result(value)
        except Exception as error:
            payload = omitted(f"the result cannot be serialised ({describe(error)})")
        else:
            if payload.size <= self.max_bytes:
                return payload, value
            payload = omitted(f"the result has {payload.size} bytes; {self.max_bytes} are kept")
        return payload, json.loads(payload.text)

    def unpack(self, content_type: str | None, text: str | None) -> Any:
        if content_type is None or text is None:
            return None
        if content_type == _OMITTED_TYPE:
            return json.loads(text)
        try:
            return self.codec.load_result(Payload(content_type, text))
        except Exception as error:
            return {OMITTED: f"the result cannot be read here ({describe(error)})"}

    def arguments(
        self, content_type: str | None, text: str | None
    ) -> tuple[list[Any], dict[str, Any]] | None:
        """None if they were erased, or cannot be read here."""
        if content_type is None or text is None:
            return None
        try:
            return self.codec.load_arguments(Payload(content_type, text))
        except Exception:
            return None
