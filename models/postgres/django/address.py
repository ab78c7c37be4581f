"""Where Django's default database is, in libpq's terms."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from psycopg.conninfo import make_conninfo
from psycopg.pq import Conninfo

from ....config.errors import SetupError, Unavailable
from ..connections import Server


def whereabouts(alias: str = DEFAULT_DB_ALIAS) -> tuple[object, ...]:
    """Changes when a test runner switches to its own database."""
    settings = connections[alias].settings_dict
    return alias, settings["NAME"], settings["HOST"], settings["PORT"], settings["USER"]


def default_server() -> Server:
    place, conninfo = _place(), default_conninfo()

    def renew() -> str:
        """Django asks its back end for each connection, which is how tokens are rotated."""
        nonlocal conninfo
        if _place() == place:  # else a test runner has moved on, and this server has not
            try:
                conninfo = default_conninfo()
            except Exception as error:
                raise Unavailable(
                    f"Django's database back end gave no credentials ({type(error).__name__}). "
                    "Check where it gets them from."
                ) from error
        return conninfo

    role = connections[DEFAULT_DB_ALIAS].settings_dict["OPTIONS"].get("assume_role")
    return Server(conninfo, role=role, renew=renew)


def _place() -> tuple[object, ...]:
    settings = connections[DEFAULT_DB_ALIAS].settings_dict
    return settings["NAME"], settings["HOST"], settings["PORT"]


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
    return make_conninfo("", **parameters)
