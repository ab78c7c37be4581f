"""The header by which a message's arrival tells that earlier ones have left the broker."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from ...models.outbox import Ticket
from .envelope import TICKET_HEADER


def written(ticket: Ticket) -> str:
    return f"{ticket.taken_at.isoformat()} {ticket.line}"


def ticket_of(headers: Mapping[str, Any]) -> Ticket | None:
    moment, _, line = str(headers.get(TICKET_HEADER, "")).partition(" ")
    with suppress(ValueError):
        if (taken_at := datetime.fromisoformat(moment)).tzinfo:
            return Ticket(taken_at, line)
    return None
