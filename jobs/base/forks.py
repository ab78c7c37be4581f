"""Keeps a fork from falling in the middle of a background pass.

A child inherits, held for ever, each lock that another thread holds at that moment. Celery and
Kombu take one to read many an attribute, and Python takes one to import a module.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...config.per_process import PerProcess

# A pass that takes longer is waiting for a server, and the pool must go on.
_LONGEST_WAIT = 2.0


class ForkBarrier:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._passes = 0
        self._forks = 0
        self._pid: int | None = None

    def hold_up_forks(self) -> None:
        """From now on, in this process only."""
        if self._pid is None:
            self._pid = os.getpid()
            os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork)

    @contextmanager
    def passing(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """For a wait inside a pass."""
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def _enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._passes += 1

    def _leave(self) -> None:
        with self._changed:
            self._passes -= 1
            self._changed.notify_all()

    def _before_fork(self) -> None:
        if self._pid == os.getpid():
            with self._changed:
                self._forks += 1
                self._changed.wait_for(lambda: not self._passes, _LONGEST_WAIT)

    def _after_fork(self) -> None:
        if self._pid == os.getpid():
            with self._changed:
                self._forks -= 1
                self._changed.notify_all()


fork_barrier = PerProcess(ForkBarrier)
