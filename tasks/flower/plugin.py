"""Fits Onceproof into a Flower that is about to start. Flower has no interface for plug-ins.

Each part imports what it needs by itself, so that one which no longer fits takes no other along.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .misfits import warn_of_misfit

if TYPE_CHECKING:
    from ..services import Services


def install(flower: Any, services: "Services") -> None:
    parts = {"task states": _show_states, "tab": _add_tab, "metrics": _add_metrics}
    for name, add in parts.items():
        try:
            add(flower, services)
        except Exception as error:
            warn_of_misfit(name, error)


def _show_states(flower: Any, _: "Services") -> None:
    from .task_rows import with_guards_word

    row = flower.events.state.Task
    row.event = with_guards_word(row.event)


def _add_tab(flower: Any, services: "Services") -> None:
    from tornado.web import StaticFileHandler

    from . import bulk, changes, pages, signal_form
    from .desk import Desk
    from .layout import Templates

    root = f"{_prefix(flower)}/onceproof"
    templates = Templates(flower.settings["template_path"], root)
    templates.check()
    shared = {"services": services, "root": root, "desk": Desk(services)}
    routes = [
        (f"{re.escape(root)}{path}/?", handler, shared)
        for module in (pages, changes, bulk, signal_form)
        for path, handler in module.ROUTES.items()
    ]
    static = {"path": str(Path(__file__).with_name("static"))}
    flower.add_handlers(
        ".*", [*routes, (f"{re.escape(root)}/static/(.*)", StaticFileHandler, static)]
    )
    flower.settings["template_loader"] = templates


def _add_metrics(flower: Any, services: "Services") -> None:
    from prometheus_client import REGISTRY

    from .metrics import MetricsPage, Readings

    readings = Readings(services)
    path = f"{re.escape(_prefix(flower))}/metrics"
    flower.add_handlers(".*", [(path, MetricsPage, {"readings": readings})])
    REGISTRY.register(readings)


def _prefix(flower: Any) -> str:
    prefix = (flower.options.url_prefix or "").strip("/")
    return f"/{prefix}" if prefix else ""
