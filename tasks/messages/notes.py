"""What a worker's main process tells the process that runs a message."""

from typing import Any, TypedDict

# Among the request's properties, because anything else would show up in the task's headers.
PROPERTY = "onceproof"


class Notes(TypedDict, total=False):
    token: str
    content_type: str
    sends_events: bool
    withdrawn: str  # Celery would have dropped it, as `cancelled` or as `expired`


def notes_of(request: Any) -> Notes:
    notes: Notes = (request.properties or {}).get(PROPERTY, {})
    return notes
