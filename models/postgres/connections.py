"""Opening connections to Postgres, and saying what went wrong with one."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors, sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from ...config.errors import OnceproofError, SetupError, Unavailable

MIGRATE = "Run: celery -A <your app> onceproof migrate"
_PAST_A_LIMIT = "54"
# An error while connecting has no SQLSTATE.
_WRONG_LOGIN = re.compile(
    r'authentication failed|no password supplied|" does not exist|no such (database|user)'
    r"|pg_hba.conf|not permitted to log in|permission denied for database"
)
_UNKNOWN_OPTION = re.compile(r'invalid URI query parameter: "(\w+)"')
# Without these, a partition leaves a statement waiting for a quarter of an hour.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "onceproof",
}
# Asked, because what a pooler announces is what its first server once said.
_DESCRIBE_SESSION = """
    SELECT pg_backend_pid(), pg_is_in_recovery(), current_setting('transaction_read_only')::bool,
        current_setting('server_encoding'), current_setting('DateStyle'),
        current_setting('default_transaction_isolation')
"""


class Connection(psycopg.Connection[Any]):
    """One of our own. It could write when it was opened."""

    is_pooled = False  # a pooler such as PgBouncer is in between, so no session is ours
    default_isolation = "read committed"
    each_transaction = b""  # what a pooler's server must be told again in every transaction
    _handlers: tuple[object, ...] = ()

    def add_notice_handler(self, callback: Any) -> None:
        """SQLAlchemy adds its own again each time that it borrows the connection."""
        if callback not in self._handlers:
            self._handlers += (callback,)
            super().add_notice_handler(callback)


class _ReadOnly(Unavailable):
    pass


class WrongLogin(Unavailable):
    """Every server answered, and turned us away. At run time that may pass, as passwords rotate."""


class Interrupted(Unavailable):
    """The statement was sent, and whether it took effect is not known."""


class Server:
    """`renew` gives the conninfo for each new connection, where credentials rotate."""

    def __init__(
        self, conninfo: str, *, role: str | None = None, renew: Callable[[], str] | None = None
    ) -> None:
        self._given = given = _parsed(conninfo)
        self._renew = renew
        self.role = role
        host, port = given.get("host") or "the local socket", given.get("port") or 5432
        self.database_name = given.get("dbname") or ""
        self.address = f"{host}:{port}/{self.database_name}"

    def connect(self) -> Connection:
        """A connection to the writable primary, in autocommit mode.

        A standby may lag, so that what it does not show proves nothing.
        """
        given = _parsed(self._renew()) if self._renew else self._given
        try:
            return self._open(given, "any")
        except _ReadOnly:
            # Only now is libpq left to choose: it believes what a pooler announces.
            with suppress(Unavailable):
                return self._open(given, "read-write")
            raise

    def reset(self, connection: Connection) -> None:
        """Makes an idle connection as it was when new, or raises."""
        connection.autocommit = True
        if not connection.is_pooled:
            connection.execute("RESET ALL; RESET ROLE", prepare=False)
        self._set_up(connection)

    def _open(self, given: dict[str, Any], target: str) -> Connection:
        parameters = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        parameters["target_session_attrs"] = target
        try:
            connection = Connection.connect(autocommit=True, **parameters)
            try:
                self._set_up(connection)
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            fix = "Correct" if _WRONG_LOGIN.search(first_line(error)) else "Start it, or correct"
            # With several hosts, psycopg lists each one's failure.
            failures = re.findall(r"^- .*", str(error), re.MULTILINE) or [str(error)]
            raise (WrongLogin if all(map(_WRONG_LOGIN.search, failures)) else Unavailable)(
                f"Cannot connect to Postgres at {self.address}: {first_line(error)}. "
                f"{fix} the database_url setting."
            ) from None
        return connection

    def _set_up(self, connection: Connection) -> None:
        [(pid, is_standby, is_read_only, encoding, date_style, isolation)] = connection.execute(
            _DESCRIBE_SESSION, prepare=False
        )
        if is_standby or is_read_only:
            raise _ReadOnly(
                f"Postgres at {self.address} takes no writes: "
                f"{connection.info.host}:{connection.info.port} is "
                f"{'a standby' if is_standby else 'read-only (default_transaction_read_only)'}, "
                "so nothing can be claimed. "
                "Bring the writable primary back, or point database_url at it."
            )
        if encoding != "UTF8":
            raise SetupError(
                f"The database at {self.address} has the encoding {encoding}, which cannot hold "
                "every key and error. Use one that was created with ENCODING 'UTF8'."
            )
        connection.default_isolation = isolation
        connection.is_pooled = pid != connection.info.backend_pid  # it hands out ids of its own
        if connection.is_pooled:
            connection.prepare_threshold = None
        if not date_style.startswith("ISO"):
            # psycopg reads no other. Input keeps its order, and a pooler tracks this setting.
            connection.execute("SET DateStyle = ISO", prepare=False)
        if self.role:
            role = sql.Identifier(self.role).as_bytes(connection)
            if connection.is_pooled:
                connection.each_transaction = b"SET LOCAL ROLE " + role
            else:
                connection.execute(b"SET ROLE " + role, prepare=False)

    def explain(self, error: psycopg.Error, schema: str) -> OnceproofError | None:
        """What to tell the user, or None if the error is the statement's own business."""
        if isinstance(error, errors.UndefinedTable | errors.InvalidSchemaName):
            return self.not_migrated(schema)
        if isinstance(error, errors.InsufficientPrivilege):
            return SetupError(
                f"Postgres at {self.address} refused: {first_line(error)}. "
                f"Make the role the owner of the schema {schema!r}."
            )
        # psycopg counts these among its operational errors, though no wait can help.
        if (error.sqlstate or "").startswith(_PAST_A_LIMIT):
            return too_large(first_line(error))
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


def too_large(why: str) -> SetupError:
    return SetupError(
        f"A statement is too large for Postgres: {why}. Pass ids in place of large values, and "
        "lower the settings max_argument_bytes, max_result_bytes and max_batch."
    )


def _parsed(conninfo: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError) as error:
        # Before an @, what looks like an option may be a part of the password.
        unknown = _UNKNOWN_OPTION.search(str(error))
        if unknown and "@" not in conninfo.partition("?")[2]:
            raise SetupError(
                f"The Postgres URL cannot be read: libpq lacks the option {unknown[1]!r}. "
                "Correct or remove it."
            ) from None
        given = None
    # A password with a bare @ or / is parsed into the host or the port, which errors show.
    if given is None or not _is_plausible(given):
        raise SetupError(
            "The Postgres URL cannot be read. Write it as "
            "postgresql://user:password@host:5432/name, with only libpq's options after ?, "
            "and percent-encode any @, /, ? or % in the password."
        )
    return given


def _is_plausible(given: dict[str, Any]) -> bool:
    ports = str(given.get("port") or "").replace(",", "")
    named = f"{str(given.get('host') or '')[1:]}{given.get('dbname') or ''}"
    return (not ports or ports.isdigit()) and "@" not in named


def is_open(connection: Connection) -> bool:
    """Notices a server's restart without a round trip: its farewell is waiting in the socket."""
    try:
        connection.pgconn.consume_input()  # the farewell
        connection.pgconn.consume_input()  # the end of the stream
    except psycopg.OperationalError:
        return False
    return True


def is_read_only(connection: Any) -> bool:
    """For a connection of either psycopg. It asks only if the server has said so itself."""
    said = connection.info.parameter_status
    if "on" not in (said("default_transaction_read_only"), said("in_hot_standby")):
        return False
    was_idle = connection.info.transaction_status == TransactionStatus.IDLE
    with connection.cursor() as cursor:
        cursor.execute("SHOW transaction_read_only")
        [(answer,)] = cursor.fetchall()
    if was_idle:
        connection.rollback()
    return bool(answer == "on")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
