"""What Onceproof does in a Django project. Anywhere else, Django is never imported."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..config.settings import Settings

if TYPE_CHECKING:
    from ..jobs.execution.attempt import Attempts
    from ..models.postgres.django.database import DjangoDatabase
    from .app import Onceproof


def is_configured() -> bool:
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        return find_spec("django") is not None
    return _is_imported() and bool(sys.modules["django.conf"].settings.configured)


def _is_imported() -> bool:
    return hasattr(sys.modules.get("django.conf"), "settings")


def database(settings: Settings) -> "DjangoDatabase | None":
    # With a URL of our own, Django may yet be configured, and its transactions must be noticed.
    if not (is_configured() or (settings.database_url and _is_imported())):
        return None
    from ..models.postgres.django.database import DjangoDatabase

    return DjangoDatabase(settings.database_url, settings.schema_name, settings.pool_size)


def share_transactions(attempts: "Attempts", shared: "DjangoDatabase") -> None:
    from ..jobs.execution.django_transaction import begin

    attempts.begin = partial(begin, shared)


def on_commit(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    from django.db import transaction

    transaction.on_commit(partial(send, *args, **kwargs))


def attach(once: "Onceproof") -> None:
    if is_configured():
        from django.db.backends.signals import connection_created
        from django.db.models.signals import post_migrate

        post_migrate.connect(partial(_migrate_too, once), weak=False)
        connection_created.connect(partial(_make_way, once), weak=False)


def _migrate_too(once: "Onceproof", using: str, **_: Any) -> None:
    """`manage.py migrate` and the test runners make our tables along with the project's."""
    from django.db import DEFAULT_DB_ALIAS, connections

    is_ours = using == DEFAULT_DB_ALIAS and once._settings.database_url is None
    if is_ours and connections[using].vendor == "postgresql":
        once.migrate()


def _make_way(once: "Onceproof", connection: Any, **_: Any) -> None:
    """Django connects under this alias to drop or clone a database, which must have no users."""
    from django.db.backends.base.base import NO_DB_ALIAS

    if connection.alias == NO_DB_ALIAS and (runtime := once._made.get("runtime")):
        runtime.close()
