"""The servers that a test runs on: the app's own, or private ones that last until exit."""

import atexit
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode

from psycopg.conninfo import conninfo_to_dict

from ...config.local.postgres import LocalPostgres
from ...config.local.redis import LocalRedis
from ...config.local.server import LocalServer
from ...config.settings import Settings, load_settings
from ...jobs.errors import SetupError
from .. import django_project
from ..messages import redis_client
from ..services import Services


def server_settings(services: Services, given: Mapping[str, Any]) -> dict[str, str]:
    """`database_url` and `lease_url` for the servers that are not named, or are given as None."""
    settings = load_settings({**services.keywords, **given}, services.app.conf)
    named: dict[str, object] = {
        "database_url": settings.database_url or django_project.is_configured() or None,
        "lease_url": None,
    }
    with suppress(SetupError):
        named["lease_url"] = redis_client.lease_url(services.app, settings)
    kinds = {"database_url": LocalPostgres, "lease_url": LocalRedis}
    return {
        name: _private(kind).url
        for name, kind in kinds.items()
        if given.get(name, named[name]) is None
    }


def database_url(settings: Settings) -> str:
    """As a URL, also where it was given in libpq's keywords or comes from Django."""
    conninfo = settings.database_url
    if conninfo is None:
        from ...models.postgres.django.address import default_conninfo

        conninfo = default_conninfo()
    if conninfo.startswith("postgresql://"):
        return conninfo
    return f"postgresql:///?{urlencode(conninfo_to_dict(conninfo), quote_via=quote)}"


@cache
def _private(kind: type[LocalServer]) -> LocalServer:
    server = kind().__enter__()
    atexit.register(server.close)
    return server
