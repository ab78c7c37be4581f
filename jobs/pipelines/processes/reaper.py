"""Runs one command, and ends all that it started when it exits, times out or loses its worker.

This is a program of its own, since a killed worker can clean up nothing. The worker holds the
other end of LIFELINE, which the kernel closes however the worker dies. In a sandbox it is the
first process, so it sees how the command really ended, and nothing there can kill it.

    reaper.py LIFELINE SECONDS PROGRAM [ARGUMENT...]

It writes `started <pid>` to LIFELINE, and then `exited <status>`, `timeout`, `stopped` or
`failed <errno>`. It imports only what loads quickly, so neither pathlib nor contextlib.
"""
# ruff: noqa: PTH123, PTH208, SIM105

import os
import select
import signal
import sys
import time

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0


def main(lifeline: int, seconds: float, command: list[str]) -> None:
    _keep_descriptors_from_command()
    _adopt_orphans()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setsid=True, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ]
        )
    except OSError as error:
        _say(lifeline, f"failed {error.errno}")
        return
    _say(lifeline, f"started {child}")
    ending = _wait(child, seconds, signals, lifeline)
    if not ending.startswith("exited"):
        _signal(-child, signal.SIGTERM)
        _wait(child, _GRACE_SECONDS, signals)
    _kill_descendants(child)
    _say(lifeline, ending)


def _keep_descriptors_from_command() -> None:
    for name in os.listdir("/dev/fd"):
        try:
            os.set_inheritable(int(name), int(name) <= 2)
        except OSError:
            pass


def _adopt_orphans() -> None:
    """Makes daemons, which leave their group and their parent, children of this process."""
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # Otherwise the command could take the lifeline and the locks from here, through /proc.
        libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _wait(child: int, seconds: float, signals: int, lifeline: int | None = None) -> str:
    deadline, worker = time.monotonic() + seconds, os.getppid()
    poller = select.poll()
    for descriptor in (signals, lifeline):
        if descriptor is not None:
            poller.register(descriptor, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return f"exited {os.waitstatus_to_exitcode(status)}"
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return "timeout"
        for descriptor, _ in poller.poll(0 if pid else min(remaining, 1) * 1000):
            if descriptor == lifeline or set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                return "stopped"
        # A fork of the worker may have kept the lifeline open.
        if os.getppid() != worker:
            return "stopped"


def _kill_descendants(group: int) -> None:
    _signal(-group, signal.SIGKILL)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        # Each death hands us that process's own children, for the next round.
        for pid in _children():
            _signal(-pid, signal.SIGKILL)
            _signal(pid, signal.SIGKILL)
        time.sleep(0.005)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == os.getpid():
            children.append(int(name))
    return children


def _signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:
        pass


def _say(lifeline: int, line: str) -> None:
    try:
        os.write(lifeline, f"{line}\n".encode())
    except OSError:
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
