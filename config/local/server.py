"""What a private Postgres and a private Redis share: a folder, a port, a password, a process."""

import secrets
import shutil
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

from ..errors import SetupError
from .child import Child
from .ports import free_port
from .private_file import write_private


class LocalServer(ABC):
    """Runs on loopback for the length of a `with` block, and keeps its address over restarts.

    With a `folder`, the data, port and password are kept there for next time; without one they
    are erased. `durable` makes writes reach the disk. `settings` are the server's own.
    """

    _clean_stop: ClassVar[signal.Signals]
    _abrupt_stop: ClassVar[signal.Signals]

    def __init__(
        self,
        folder: Path | None = None,
        *,
        durable: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.durable = durable
        self.settings = dict(settings or {})
        self._temporary = folder is None
        self.folder = (folder or Path(tempfile.mkdtemp(prefix="onceproof-"))).absolute()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.port, self.password = self._recall_access()
        self.child: Child | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def url(self) -> str:
        """Holds the password."""

    @property
    def log_file(self) -> Path:
        return self.folder / "server.log"

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.running

    def start(self) -> None:
        if not self.running:
            self.stop()
            self.child = self._launch()
            self.child.wait_until(self._answers)

    def stop(self, *, crash: bool = False) -> None:
        """With `crash`, the server gets no chance to save anything or say goodbye."""
        if self.child:
            self.child.stop(self._abrupt_stop if crash else self._clean_stop)
            self.child = None

    def restart(self, *, crash: bool = False) -> None:
        self.stop(crash=crash)
        self.start()

    def close(self) -> None:
        self.stop(crash=self._temporary)
        if self._temporary:
            self._erase()

    def _erase(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _recall_access(self) -> tuple[int, str]:
        record = self.folder / "access"
        try:
            last_port, password = record.read_text().split()
            port = free_port(int(last_port))
        except FileNotFoundError:
            port, password = free_port(), secrets.token_hex(16)
        except (ValueError, OverflowError):
            raise SetupError(
                f"{record} is damaged: it should hold a port and a password. "
                f"Restore it, or remove {self.folder} to start again with no data."
            ) from None
        write_private(record, f"{port} {password}\n")
        return port, password

    @abstractmethod
    def _launch(self) -> Child: ...

    @abstractmethod
    def _answers(self) -> bool: ...
