"""The header by which a message's arrival tells that earlier ones have left the broker."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from ...models.outbox import Ticket
from .envelope import TICKET_HEADER


def written(ticket: Ticket) -> str:
    return f"{ticket.taken_at.isoformat()} {ticket.first_id} {ticket.line}"


def taken_at(headers: Mapping[str, Any]) -> datetime | None:
    ticket = read(headers.get(TICKET_HEADER))
    return ticket.taken_at if ticket else None


def read(text: object) -> Ticket | None:
    with suppress(ValueError):
        moment, first_id, line = str(text).split(" ", 2)
        if (taken_at := datetime.fromisoformat(moment)).tzinfo and 0 <= int(first_id) < 2**63:
            return Ticket(taken_at, int(first_id), line)
    return None
