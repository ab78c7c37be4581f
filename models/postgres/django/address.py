"""Where Django's default database is, in libpq's terms."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from psycopg.conninfo import make_conninfo
from psycopg.pq import Conninfo

from ....config.errors import SetupError


def whereabouts(alias: str = DEFAULT_DB_ALIAS) -> tuple[object, ...]:
    """Changes when a test runner switches to its own database."""
    settings = connections[alias].settings_dict
    return alias, settings["NAME"], settings["HOST"], settings["PORT"], settings["USER"]


def default_conninfo() -> str:
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "postgresql":
        raise SetupError(
            f"Onceproof needs Postgres, and Django's default database is {connection.vendor}. "
            "Change that, or pass database_url= to Onceproof()."
        )
    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    given: dict[str, Any] = connection.get_connection_params()
    parameters = {
        name: str(given[name]) for name in known & given.keys() if given[name] is not None
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
    return make_conninfo("", **parameters)
