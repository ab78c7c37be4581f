"""A background program that never outlives the process that started it."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..errors import Unavailable
from .account import Account

# Its input closes when this process ends, however that happens: SIGKILL runs no clean-up of ours.
_WATCHDOG = 'read -r _; kill -s "$1" -- "-$2"; kill -s CONT -- "-$2"'
_LOG_LINES_IN_AN_ERROR = 15


class Child:
    """A program in a process group of its own, so a terminal's Ctrl-C does not reach it."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        log: Path,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        account: Account | None = None,
        when_orphaned: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.name = name
        self.log = log
        log.touch(mode=0o600)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **(account.popen_options() if account else {}),
            )
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", when_orphaned.name[3:], str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def last_words(self) -> str:
        return "\n".join(self.output().splitlines()[-_LOG_LINES_IN_AN_ERROR:])

    def wait_until(self, is_ready: Callable[[], bool], timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while not is_ready():
            if not self.running:
                raise Unavailable(f"{self.name} stopped while starting:\n{self.last_words()}")
            if time.monotonic() > deadline:
                raise Unavailable(f"{self.name} is not up after {timeout} s:\n{self.last_words()}")
            time.sleep(0.03)

    def signal_group(self, number: signal.Signals) -> None:
        if self._watchdog.returncode is None:  # Once it is stopped, the id may be someone else's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def signal_leader(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def stop(self, number: signal.Signals = signal.SIGTERM, timeout: float = 30) -> None:
        """Ask the program to end, and kill whatever is left of it after `timeout`."""
        self.signal_group(signal.SIGCONT)
        self.signal_leader(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self.kill()

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        self._process.wait()
        if self._watchdog.returncode is None:
            self._watchdog.kill()
            self._watchdog.communicate()
