"""Two or more pool processes die close together, so that the pool hands a request on.

The second is slow to pick its request up, and has applied the effect and died while the main
process is still logging the first death. The pool then takes the request for one that never began.
"""

import logging
import os
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from celery import signals

from support.waiting import eventually

_TO_FALL_IDLE = 0.3


def log_errors_slowly(diary):
    """For the app. Like a handler that sends mail, it can keep the main process waiting."""

    class Slow(logging.Handler):
        def handle(self, record):
            # By this line, the pool has listed its dead and is going through its requests.
            if "was cut off" in str(record.msg):
                diary.checkpoint(_logging(os.getpid()))

    @signals.after_setup_logger.connect(weak=False)
    def add_handler(logger, **_):
        logger.addHandler(Slow(logging.ERROR))


def kill_pair(post, diary, first, *, hand_out, wait_for):
    """`first` is busy. `hand_out()` gives the others work, and `wait_for(gate)` an arrival."""
    others = [pid for pid in post.children() if pid != first]
    with (
        diary.hold(_logging(post.worker.pid), first=1) as logging_the_death,
        ExitStack() as gates,
    ):
        with ExitStack() as slowness:
            with _stopped([post.worker.pid]):
                time.sleep(_TO_FALL_IDLE)  # the others end their jobs, and get no more
                slowness.enter_context(_stopped(others))
            applied = gates.enter_context(diary.hold(f"{post.name} after the effect"))
            hand_out()
            _send(signal.SIGKILL, [first])
            wait_for(logging_the_death)
        wait_for(applied)
        seconds = [pid for pid in applied.arrivals() if pid in others] or others[:1]
        _send(signal.SIGKILL, seconds)
        eventually(lambda: all(map(_is_dead, seconds)), "the pool processes to die")


def _is_dead(pid):
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    return "State:\tZ" in status and "Threads:\t1\n" in status


def _logging(pid):
    return f"{pid} logging an error"


@contextmanager
def _stopped(pids):
    _send(signal.SIGSTOP, pids)
    try:
        yield
    finally:
        _send(signal.SIGCONT, pids)


def _send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
