"""Finds the app that a command is about, and spells the commands that can follow."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from ...config.local.stack import running_variables
from ...jobs.base.escaping import quoted
from ...jobs.base.text import describe
from ...jobs.errors import OnceproofError, SetupError
from .. import django_project
from ..names import APP_ATTRIBUTE
from .output.failures import BadUsage

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..services import Services

_STANDALONE = "onceproof.tasks.standalone"


class Target:
    def __init__(self, context: click.Context) -> None:
        self._root = context.find_root()
        self._name = self._root.params.get("app")
        self._under_celery = hasattr(self._root.obj, "app")

    @property
    def is_named(self) -> bool:
        return bool(self._name)

    @cached_property
    def app(self) -> Any:
        if "ONCEPROOF_DATABASE_URL" not in os.environ and not (self._under_celery and self._name):
            os.environ.update(running_variables())
        if self._under_celery and (self._name or hasattr(self._root.obj.app, APP_ATTRIBUTE)):
            return self._root.obj.app
        return _find_app(self._name or _STANDALONE)

    @cached_property
    def tasks(self) -> dict[str, Any]:
        """The app's tasks by name, with its modules imported as a worker would."""
        try:
            self.app.loader.import_default_modules()
            self.app.finalize()
        except OnceproofError:
            raise
        except Exception as error:
            raise SetupError(f"The app's tasks cannot be imported: {describe(error)}") from None
        return dict(self.app.tasks)

    @cached_property
    def definitions(self) -> "Services":
        """For a command that needs no database."""
        if not hasattr(self.app, APP_ATTRIBUTE):
            _ = self.tasks  # it may be made in one of their modules
        services: Services | None = getattr(self.app, APP_ATTRIBUTE, None)
        if services is None:
            raise SetupError(
                "This Celery app has no Onceproof. Add `once = Onceproof(app)` where it is made."
            )
        return services

    @cached_property
    def services(self) -> "Services":
        services = self.definitions
        has_database = services.settings.database_url or django_project.is_configured()
        if not self._name and not has_database:
            raise SetupError(
                "No database is known here. Name your app with -A, run `onceproof up` in this "
                "folder, or set ONCEPROOF_DATABASE_URL."
            )
        return services

    @property
    def runtime(self) -> "Runtime":
        return self.services.runtime

    def command(self, *words: str, options: str = "") -> str:
        """A line to paste, begun the way that this one was. `options` go in as they are."""
        named = ["-A", self._name] if isinstance(self._name, str) else []
        start = ["celery", *named, "onceproof"] if self._under_celery else ["onceproof", *named]
        first = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
        guarded = ["--", *words[first:]] if words[first:] else []
        parts = (*map(quoted, [*start, *words[:first]]), options, *map(quoted, guarded))
        return " ".join(part for part in parts if part)


def current_target() -> Target:
    context = click.get_current_context()
    target: Target = context.meta.setdefault(__name__, Target(context))
    return target


def _find_app(name: str) -> Any:
    from celery import Celery
    from celery.app.utils import find_app

    try:
        app = find_app(name)
    except OnceproofError:
        raise
    except Exception as error:
        raise BadUsage(f"The app {name!r} cannot be loaded: {describe(error)}") from None
    if not isinstance(app, Celery):
        raise BadUsage(f"{name!r} is not a Celery app. Name one, as in -A shop.celery:app.")
    return app
