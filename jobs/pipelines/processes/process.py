"""Runs a command under the reaper, with no shell and no terminal."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..runner import Stopped
from .output import Output

REAPER = Path(__file__).resolve().with_name("reaper.py")
_TICK_SECONDS = 0.25
_BLOCK = 1024 * 1024


class _Idle(Exception):
    pass


@dataclass(frozen=True)
class Exit:
    """How a command ended. `problem` is set unless it exited by itself."""

    status: int | None
    problem: str | None = None

    @property
    def never_began(self) -> bool:
        return (self.problem or "").startswith("could not start")

    @property
    def complaint(self) -> str | None:
        return self.problem or (f"exited {self.status}" if self.status else None)


def run_command(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    timeout: float,
    output: Output,
    errors: Output | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    holding: Sequence[int] = (),
    idle_timeout: float | None = None,
    sandbox: Sequence[str] = (),
) -> Exit:
    """Returns, or raises `Stopped`, once no process that the command started is left.

    Standard error joins `output` unless `errors` is given. The locks in `holding` stay held for as
    long as any of those processes lives, even if this one dies first. `sandbox` is the words
    that start one, in which `REAPER` and this Python can be read.
    """
    # The sandbox need not hold the virtualenv that leads to this Python.
    python = os.path.realpath(sys.executable) if sandbox else sys.executable
    start = [*sandbox, python, "-IS", str(REAPER)]
    lifeline, far_end = socket.socketpair()
    with lifeline:
        with far_end:
            reaper = subprocess.Popen(
                [*start, str(far_end.fileno()), str(timeout), *command],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if errors else subprocess.STDOUT,
                pass_fds=[far_end.fileno(), *holding],
                # A signal to the worker's whole group must leave it alive to clean up.
                start_new_session=True,
            )
        with reaper:
            streams = [(reaper.stdout, output), (reaper.stderr, errors)]
            pipes = {pipe.fileno(): sink for pipe, sink in streams if pipe and sink}
            try:
                said = _follow(lifeline, pipes, should_stop, idle_timeout)
            except _Idle:
                return Exit(None, f"printed nothing for {idle_timeout:g} s (idle_timeout)")
            finally:
                with suppress(OSError):
                    lifeline.shutdown(socket.SHUT_RDWR)
    if sandbox and not said:
        return Exit(None, "could not start in its sandbox")
    return _exit(said, command[0], timeout, is_sandboxed=bool(sandbox))


def _follow(
    lifeline: socket.socket,
    pipes: Mapping[int, Output],
    should_stop: Callable[[], bool],
    idle_timeout: float | None,
) -> str:
    said, supervising = b"", True
    heard = time.monotonic()
    next_tick = heard + _TICK_SECONDS
    with selectors.DefaultSelector() as selector:
        for descriptor in (lifeline.fileno(), *pipes):
            selector.register(descriptor, selectors.EVENT_READ)
        while supervising:
            # Taken first: if this process is held up, what is printed meanwhile is still heard.
            asked = time.monotonic()
            for key, _ in selector.select(_TICK_SECONDS):
                if key.fd not in pipes:
                    words = lifeline.recv(256)
                    heard = time.monotonic()
                    said, supervising = said + words, bool(words)
                elif block := os.read(key.fd, _BLOCK):
                    pipes[key.fd].write(block)
                    heard = time.monotonic()
                else:
                    selector.unregister(key.fd)
            # Once the reaper has said how the command ended, its silence is no fault.
            if idle_timeout and asked - heard >= idle_timeout and said.count(b"\n") < 2:
                raise _Idle
            if time.monotonic() >= next_tick:
                for sink in pipes.values():
                    sink.flush()
                if should_stop():
                    raise Stopped
                next_tick = time.monotonic() + _TICK_SECONDS
        # One read empties a pipe. Waiting for its end could wait for a process that got away.
        for key, _ in selector.select(0):
            if key.fd in pipes:
                pipes[key.fd].write(os.read(key.fd, _BLOCK))
    return said.decode()


def _exit(said: str, program: str, timeout: float, *, is_sandboxed: bool) -> Exit:
    match said.split():
        case ["started", _, "exited", status] if int(status) >= 0:
            return Exit(int(status))
        case ["started", _, "exited", status]:
            return Exit(int(status), f"was killed by {_signal_name(-int(status))}")
        case ["started", _, "timeout"]:
            return Exit(None, f"timed out after {timeout:g} s")
        case ["failed", number]:
            return Exit(None, f"could not start {program!r} ({os.strerror(int(number))})")
        # A sandbox ends with its reaper, and its numbers are not this host's.
        case ["started", group] if not is_sandboxed:
            with suppress(OSError):
                os.killpg(int(group), signal.SIGKILL)
    return Exit(None, "was killed")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
