"""A private Redis."""

import signal
import socket

from .child import Child
from .ports import LOOPBACK
from .private_file import write_private
from .programs import redis_program
from .server import LocalServer


class LocalRedis(LocalServer):
    """Unless it is `durable`, a restart loses all that it held."""

    _clean_stop = signal.SIGTERM
    _abrupt_stop = signal.SIGKILL

    @property
    def url(self) -> str:
        return self.database_url(0)

    def database_url(self, number: int) -> str:
        return f"redis://:{self.password}@{LOOPBACK}:{self.port}/{number}"

    def _launch(self) -> Child:
        settings = {
            "bind": LOOPBACK,
            "port": self.port,
            "requirepass": self.password,
            "save": '""',
            "appendonly": "yes" if self.durable else "no",
            **self.settings,
        }
        # In a file, because any user can read a command line.
        file = self.folder / "redis.conf"
        write_private(file, "".join(f"{name} {value}\n" for name, value in settings.items()))
        return Child(
            "Redis",
            [redis_program(), file],
            log=self.log_file,
            cwd=self.folder,
            when_orphaned=self._clean_stop,
        )

    def _answers(self) -> bool:
        try:
            with (
                socket.create_connection((LOOPBACK, self.port), timeout=5) as connection,
                connection.makefile("rb") as replies,
            ):
                connection.sendall(f"AUTH {self.password}\r\nPING\r\n".encode())
                return [replies.readline(), replies.readline()] == [b"+OK\r\n", b"+PONG\r\n"]
        except OSError:
            return False
