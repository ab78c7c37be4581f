"""The servers that a test runs on: the app's own, or private ones that last until exit."""

import atexit
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from ...config.local.postgres import LocalPostgres
from ...config.local.redis import LocalRedis
from ...config.local.server import LocalServer
from ...config.settings import load_settings
from ...jobs.errors import SetupError
from .. import lease_store
from ..onceproof import Onceproof


def server_settings(once: Onceproof, given: Mapping[str, Any]) -> dict[str, str]:
    """`database_url` and `lease_url` for the servers that are not named, or are given as None."""
    settings = load_settings({**once._keywords, **given}, once.app.conf)
    named = {"database_url": settings.database_url, "lease_url": None}
    with suppress(SetupError):
        named["lease_url"] = lease_store.lease_url(once.app, settings)
    kinds = {"database_url": LocalPostgres, "lease_url": LocalRedis}
    return {
        name: _private(kind).url
        for name, kind in kinds.items()
        if given.get(name, named[name]) is None
    }


@cache
def _private(kind: type[LocalServer]) -> LocalServer:
    server = kind().__enter__()
    atexit.register(server.close)
    return server
