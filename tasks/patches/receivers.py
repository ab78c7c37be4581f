"""Whose code Celery's signals would call. It tells only whether there is any."""

from typing import Any


def has_apps_receivers(signal: Any, sender: object) -> bool:
    """Other than ours, and Celery's own, such as those that close Django's connections."""
    return any(
        not (getattr(receiver, "__module__", None) or "").startswith(("celery.", "onceproof."))
        for receiver in signal._live_receivers(sender)
    )
