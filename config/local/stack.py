"""A private Postgres and Redis together, and the variables that point an app at them."""

import fcntl
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SetupError
from .private_file import write_private

if TYPE_CHECKING:
    from .postgres import LocalPostgres
    from .redis import LocalRedis

KEPT_FOLDER = Path(".onceproof/local")
VARIABLES_FILE = KEPT_FOLDER / "env"
_LOCK_FILE = KEPT_FOLDER / "lock"


@dataclass(frozen=True)
class Stack:
    postgres: "LocalPostgres"
    redis: "LocalRedis"

    @property
    def variables(self) -> dict[str, str]:
        return {
            "ONCEPROOF_DATABASE_URL": self.postgres.url,
            "CELERY_BROKER_URL": self.redis.url,
            "CELERY_RESULT_BACKEND": self.redis.url,
        }


@contextmanager
def temporary_stack() -> Iterator[Stack]:
    with _servers(None) as stack:
        yield stack


@contextmanager
def kept_stack() -> Iterator[Stack]:
    """Keeps its data under the current folder, where `running_variables` finds it."""
    with ExitStack() as cleanup:
        try:
            KEPT_FOLDER.mkdir(parents=True, exist_ok=True)
            (KEPT_FOLDER / ".gitignore").write_text("*\n")
            lock = cleanup.enter_context(_LOCK_FILE.open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                "`onceproof up` is already running in this folder. Use that one, or stop it first."
            ) from None
        except OSError as error:
            raise SetupError(
                f"Cannot keep data in {KEPT_FOLDER.absolute()}: {error.strerror}. "
                "Run this in a folder that you can write."
            ) from error
        stack = cleanup.enter_context(_servers(KEPT_FOLDER))
        lines = [f"export {name}={shlex.quote(url)}\n" for name, url in stack.variables.items()]
        write_private(VARIABLES_FILE, "".join(lines))
        yield stack


def running_variables() -> dict[str, str]:
    """The variables of the stack that is up in the current folder. Empty if there is none."""
    try:
        with _LOCK_FILE.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                words = shlex.split(VARIABLES_FILE.read_text())
                return dict(word.split("=", 1) for word in words if "=" in word)
    except OSError:
        pass
    return {}


@contextmanager
def _servers(folder: Path | None) -> Iterator[Stack]:
    # Every command asks for `running_variables`, and need not load a database driver for that.
    from .postgres import LocalPostgres
    from .redis import LocalRedis

    kept = folder is not None
    with (
        LocalPostgres(folder and folder / "postgres", durable=kept) as postgres,
        LocalRedis(folder and folder / "redis", durable=kept) as redis,
    ):
        yield Stack(postgres, redis)
