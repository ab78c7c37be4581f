"""Opening connections to Postgres, and saying what went wrong with one."""

from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError

from ...config.errors import OnceproofError, SetupError, Unavailable

Connection = psycopg.Connection[Any]

MIGRATE = "Run: celery -A <your app> onceproof migrate"
# Without these, a partition leaves a statement waiting for a quarter of an hour.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "onceproof",
}


class Interrupted(Unavailable):
    """The statement was sent, and whether it took effect is not known."""


class Server:
    def __init__(self, conninfo: str) -> None:
        try:
            given = conninfo_to_dict(conninfo)
        except (psycopg.Error, UnicodeError):
            given = None
        # A password with a bare @ or / is parsed into the host or the port, which errors show.
        if given is None or not _is_plausible(given):
            raise SetupError(
                "The Postgres URL cannot be read. Write it as "
                "postgresql://user:password@host:5432/name, with only libpq's options after ?, "
                "and percent-encode any @, /, ? or % in the password."
            )
        self._parameters: dict[str, Any] = {**_DEFAULTS, **given}
        host, port = given.get("host") or "the local socket", given.get("port") or 5432
        self.database_name = given.get("dbname") or ""
        self.address = f"{host}:{port}/{self.database_name}"

    def connect(self) -> Connection:
        """A connection in autocommit mode."""
        try:
            connection = psycopg.connect(autocommit=True, **self._parameters)
            if is_pooled(connection):
                connection.prepare_threshold = None
        except psycopg.Error as error:
            raise Unavailable(
                f"Cannot connect to Postgres at {self.address}: {first_line(error)}. "
                "Start it, or correct the database_url setting."
            ) from None
        return connection

    def explain(self, error: psycopg.Error, schema: str) -> OnceproofError | None:
        """What to tell the user, or None if the error is the statement's own business."""
        if isinstance(error, errors.UndefinedTable | errors.InvalidSchemaName):
            return self.not_migrated(schema)
        if isinstance(error, errors.InsufficientPrivilege):
            return SetupError(
                f"Postgres at {self.address} refused: {first_line(error)}. "
                f"Make the role the owner of the schema {schema!r}."
            )
        if isinstance(
            error,
            psycopg.OperationalError
            | psycopg.InterfaceError
            | errors.ReadOnlySqlTransaction
            | errors.IdleInTransactionSessionTimeout,
        ):
            return Interrupted(
                f"Postgres at {self.address} did not finish a statement: {first_line(error)}. "
                "Check the server and try again."
            )
        return None

    def not_migrated(self, schema: str) -> SetupError:
        return SetupError(
            f"Onceproof's tables in the schema {schema!r} at {self.address} are missing or "
            f"out of date. {MIGRATE}"
        )


def _is_plausible(given: dict[str, Any]) -> bool:
    ports = str(given.get("port") or "").replace(",", "")
    named = f"{str(given.get('host') or '')[1:]}{given.get('dbname') or ''}"
    return (not ports or ports.isdigit()) and "@" not in named


def is_pooled(connection: Connection) -> bool:
    """Whether a pooler such as PgBouncer is in between: it hands out process ids of its own."""
    row = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    return row != (connection.info.backend_pid,)


def pooled_engine(connect: Any, size: int, **options: Any) -> Engine:
    engine = create_engine(
        "postgresql+psycopg://",
        creator=connect,
        pool_size=size,
        pool_use_lifo=True,
        use_native_hstore=False,
        **options,
    )
    event.listen(engine, "checkout", _discard_if_closed)
    return engine


def _discard_if_closed(connection: Connection, *_: object) -> None:
    if not is_open(connection):
        raise DisconnectionError


def is_open(connection: Connection) -> bool:
    """Notices a server's restart without a round trip: its farewell is waiting in the socket."""
    try:
        connection.pgconn.consume_input()  # the farewell
        connection.pgconn.consume_input()  # the end of the stream
    except psycopg.OperationalError:
        return False
    return True


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
