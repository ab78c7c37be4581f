"""The one kind of background thread: a bounded pass, a pause, and again."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import OnceproofError
from .forks import fork_barrier
from .text import describe

logger = logging.getLogger("onceproof")

_REPEAT_WARNING_AFTER = 60.0


class Health:
    """How a repeated pass is doing. A fault that lasts is logged once a minute."""

    # Shared, because a server that is down or a missing migration stops every loop alike.
    _last_logged = ("", 0.0)

    def __init__(self, name: str) -> None:
        self.name = name
        self.passes = 0
        self.error: str | None = None
        self._passed_at: float | None = None
        self._warned_at = 0.0

    def passed(self) -> None:
        if self.error:
            Health._last_logged = "", 0.0
            logger.warning("Onceproof's %s works again.", self.name)
        self.passes += 1
        self.error = None
        self._passed_at = time.monotonic()

    def failed(self, error: Exception) -> None:
        now, text = time.monotonic(), describe(error)
        is_news = self.error is None or now - self._warned_at > _REPEAT_WARNING_AFTER
        last_text, last_at = Health._last_logged
        if is_news and (text != last_text or now - last_at > _REPEAT_WARNING_AFTER):
            self._warned_at = now
            Health._last_logged = text, now
            logger.error(
                "Onceproof's %s failed, and will keep trying: %s",
                self.name,
                text,
                exc_info=None if isinstance(error, OnceproofError) else error,
            )
        self.error = text

    def report(self) -> dict[str, Any]:
        since = None if self._passed_at is None else round(time.monotonic() - self._passed_at, 3)
        return {"passes": self.passes, "seconds_since_pass": since, "error": self.error}


class Loop:
    def __init__(
        self,
        name: str,
        run_once: Callable[[], float],
        pause_on_error: float,
        after_last_pass: Callable[[], None] = lambda: None,
    ) -> None:
        """`run_once` returns the seconds until its next pass."""
        self.health = Health(name)
        self._run_once = run_once
        self._pause_on_error = pause_on_error
        self._after_last_pass = after_last_pass
        self._woken = threading.Event()
        self._stopping = False
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    name = f"onceproof {self.health.name}"
                    self._thread = threading.Thread(target=self._run, name=name, daemon=True)
                    self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, wait: float = 0.0) -> None:
        self._stopping = True
        self._woken.set()
        if self._thread and wait:
            self._thread.join(wait)

    def _run(self) -> None:
        barrier = fork_barrier.get()
        while not self._stopping:
            self._woken.clear()
            with barrier.passing():
                pause = self._pass()
            if pause is None:
                time.sleep(self._pause_on_error)
            elif pause > 0 and not self._stopping:
                self._woken.wait(pause)
        self._after_last_pass()

    def _pass(self) -> float | None:
        try:
            pause = self._run_once()
        except Exception as error:
            if not self._stopping:
                self.health.failed(error)
            return None
        self.health.passed()
        return pause
