"""An entry in the log, as callers see it."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    cursor: int
    type: str
    key: str
    at: datetime
    data: dict[str, Any]


def event_of(row: tuple[Any, ...]) -> Event:
    return Event(cursor=row[0], type=row[1], key=row[2], at=row[3], data=json.loads(row[4]))


def as_plain_data(event: Event) -> dict[str, Any]:
    return {
        "cursor": event.cursor,
        "type": event.type,
        "key": event.key,
        "at": event.at.isoformat(),
        "data": event.data,
    }
