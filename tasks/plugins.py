"""Joins `celery beat` and `celery flower` when they start. Until then it imports nothing."""

import sys
from functools import cache, wraps
from typing import Any

from celery import signals

from .names import APP_ATTRIBUTE


@cache
def join_beat_and_flower() -> None:
    signals.beat_init.connect(_join_beat, weak=False)
    # Every `celery` command has imported Flower by now, and no other process needs it.
    if module := sys.modules.get("flower.app"):
        try:
            module.Flower.start = _after_joining(module.Flower.start)
        except AttributeError as error:
            if "flower" in sys.argv:
                _warn(error)


def _warn(error: Exception) -> None:
    from .flower.misfits import warn_of_misfit

    warn_of_misfit("tab", error)


def _join_beat(sender: Any, **_: Any) -> None:
    if hasattr(sender.app, APP_ATTRIBUTE):
        from .sending.beat import adopt

        adopt(sender.scheduler)


def _after_joining(start: Any) -> Any:
    @wraps(start)
    def join_and_start(flower: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if services := getattr(flower.capp, APP_ATTRIBUTE, None):
                from .flower.plugin import install

                install(flower, services)
        except Exception as error:
            _warn(error)
        return start(flower, *args, **kwargs)

    return join_and_start
