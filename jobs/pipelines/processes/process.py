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

_REAPER = str(Path(__file__).with_name("reaper.py"))
_TICK_SECONDS = 0.25
_BLOCK = 1024 * 1024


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
) -> Exit:
    """Returns, or raises `Stopped`, once no process that the command started is left.

    Standard error joins `output` unless `errors` is given. The locks in `holding` stay held for as
    long as any of those processes lives, even if this one dies first.
    """
    lifeline, far_end = socket.socketpair()
    with lifeline:
        with far_end:
            reaper = subprocess.Popen(
                [sys.executable, "-IS", _REAPER, str(far_end.fileno()), str(timeout), *command],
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
                said = _follow(lifeline, pipes, should_stop)
            finally:
                with suppress(OSError):
                    lifeline.shutdown(socket.SHUT_RDWR)
    return _exit(said, command[0], timeout)


def _follow(
    lifeline: socket.socket, pipes: Mapping[int, Output], should_stop: Callable[[], bool]
) -> str:
    said, supervising = b"", True
    next_tick = time.monotonic() + _TICK_SECONDS
    with selectors.DefaultSelector() as selector:
        for descriptor in (lifeline.fileno(), *pipes):
            selector.register(descriptor, selectors.EVENT_READ)
        while supervising:
            for key, _ in selector.select(_TICK_SECONDS):
                if key.fd not in pipes:
                    words = lifeline.recv(256)
                    said, supervising = said + words, bool(words)
                elif block := os.read(key.fd, _BLOCK):
                    pipes[key.fd].write(block)
                else:
                    selector.unregister(key.fd)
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


def _exit(said: str, program: str, timeout: float) -> Exit:
    match said.split():
        case ["started", _, "exited", status] if int(status) >= 0:
            return Exit(int(status))
        case ["started", _, "exited", status]:
            return Exit(int(status), f"was killed by {_signal_name(-int(status))}")
        case ["started", _, "timeout"]:
            return Exit(None, f"timed out after {timeout:g} s")
        case ["failed", number]:
            return Exit(None, f"could not start {program!r} ({os.strerror(int(number))})")
        case ["started", group]:
            with suppress(OSError):
                os.killpg(int(group), signal.SIGKILL)
    return Exit(None, "was killed")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
