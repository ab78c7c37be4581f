"""What Onceproof does in a Django project. Anywhere else, Django is never imported."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..config.settings import Settings

if TYPE_CHECKING:
    from ..jobs.execution.transaction import BodyTransaction
    from ..models.postgres.django.database import DjangoDatabase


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


def shared_transactions(shared: "DjangoDatabase") -> "Callable[[], BodyTransaction]":
    from ..jobs.execution.django_transaction import begin

    return partial(begin, shared)


def on_commit(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    from django.db import transaction

    transaction.on_commit(partial(send, *args, **kwargs))


def attach(
    settings: Callable[[], Settings], migrate: Callable[[], None], disconnect: Callable[[], None]
) -> None:
    if not is_configured():
        return
    from django.db.backends.signals import connection_created
    from django.db.models.signals import post_migrate

    def migrate_too(using: str, **_: Any) -> None:
        """`manage.py migrate` and the test runners make our tables along with the project's."""
        from django.db import DEFAULT_DB_ALIAS, connections

        is_ours = using == DEFAULT_DB_ALIAS and settings().database_url is None
        if is_ours and connections[using].vendor == "postgresql":
            migrate()

    def make_way(connection: Any, **_: Any) -> None:
        """Django connects under this alias to drop or clone a database, which must be unused."""
        from django.db.backends.base.base import NO_DB_ALIAS

        if connection.alias == NO_DB_ALIAS:
            disconnect()

    post_migrate.connect(migrate_too, weak=False)
    connection_created.connect(make_way, weak=False)
