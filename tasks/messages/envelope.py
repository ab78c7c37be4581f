"""The stored form of a Celery message's headers and route.

Format 1 is a JSON object. All but `v` may be left out:

    v           1
    headers     those that differ from the defaults of Celery's protocol 2
    properties  arguments for Kombu's `publish`: priority, reply_to, compression and so on
    route       [exchange, routing key]; without it, the row's queue or the relay's router decides
    followed    true if a link, a chain or a chord waits for the message
    canvas      true if the body is a whole signature, to be applied by the relay
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from kombu.utils import json

from ...jobs.errors import InvalidCall, SetupError

FORMAT = 1
KEY_HEADER = "operation_key"
# Holds the message's own id, so that it means nothing when a task forwards its headers.
RECORDED_HEADER = "onceproof_recorded"
# For `request.eta`. The outbox has done the waiting, so Celery's own header stays empty.
ETA_HEADER = "onceproof_eta"
# On the plain task in which a replacement ends. It holds the id that the task has taken over.
REPLACES_HEADER = "onceproof_replaces"
SLOT_HEADER = "onceproof_slot"
TICKET_HEADER = "onceproof_ticket"

DEFAULT_HEADERS: Mapping[str, Any] = {
    "lang": "py",
    "shadow": None,
    "eta": None,
    "expires": None,
    "group": None,
    "group_index": None,
    "retries": 0,
    "timelimit": [None, None],
    "parent_id": None,
    "ignore_result": None,
    "replaced_task_nesting": 0,
    "stamped_headers": None,
    "stamps": {},
}
# The row or the relay supplies these.
_NOT_STORED = frozenset(
    {"id", "task", "eta", "retries", "origin", "compression", RECORDED_HEADER, TICKET_HEADER}
)


def is_from_outbox(headers: Mapping[str, Any], task_id: str | None = None) -> bool:
    """`task_id` is needed only where Celery has taken the id out of the headers."""
    mark = headers.get(RECORDED_HEADER)
    return mark is not None and mark == (task_id or headers.get("id"))


def slot_of(headers: Mapping[str, Any]) -> datetime | None:
    if (given := headers.get(SLOT_HEADER)) is None:
        return None
    with suppress(ValueError):
        if (slot := datetime.fromisoformat(str(given))).tzinfo:
            return slot
    raise InvalidCall(f"The {SLOT_HEADER} header must be a time with its offset, not {given!r}.")


def seal(
    task_id: str,
    headers: Mapping[str, Any],
    properties: Mapping[str, Any],
    route: tuple[str, str] | None,
    *,
    followed: bool,
) -> str:
    kept = {
        name: value
        for name, value in headers.items()
        if name not in _NOT_STORED
        and not name.startswith(("x-death", "x-first-death-", "x-last-death-"))
        and (name not in DEFAULT_HEADERS or value != DEFAULT_HEADERS[name])
        and (name, value) != ("root_id", task_id)
    }
    parts = {
        "headers": kept,
        "properties": {name: value for name, value in properties.items() if value is not None},
        "route": route,
        "followed": followed,
    }
    envelope = {"v": FORMAT, **{name: part for name, part in parts.items() if part}}
    return str(json.dumps(envelope, separators=(",", ":")))


CANVAS = json.dumps({"v": FORMAT, "canvas": True})


@lru_cache(maxsize=256)
def opened(text: str) -> Mapping[str, Any]:
    envelope: Mapping[str, Any] = json.loads(text)
    if envelope.get("v") != FORMAT:
        raise SetupError(
            f"This message has format {envelope.get('v')!r}, from a later Onceproof. "
            "It waits for a worker that has been upgraded."
        )
    return envelope
