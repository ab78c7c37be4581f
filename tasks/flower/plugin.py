"""Fits Onceproof into a Flower that is about to start. Flower has no interface for plug-ins."""

from typing import TYPE_CHECKING, Any

from .task_rows import with_guards_word

if TYPE_CHECKING:
    from ..onceproof import Onceproof


def install(flower: Any, once: "Onceproof") -> None:
    row = flower.events.state.Task
    row.event = with_guards_word(row.event)
