"""Drives a relay: on a notification, else when the next message is due.

One relay leads, and looks at once. The others look a moment later, in case it is busy or frozen.
"""

import time

from .listener import Listener
from .relay import Relay

_POLL_WHILE_LISTENING = 2.0
_POLL = 0.4
_FOLLOW_AFTER = 0.1
# A steady stream of single enqueues is gathered into batches; a lone one is not held up.
_BUSY_WITHIN = 0.005
_GATHER_FOR = 0.02
_BUSY_AFTER_PASSES = 4
# Under one concurrency key each message waits for the one before, so a pause only slows it.
_PASSES_AFTER_A_VAIN_PAUSE = 100


class RelayLoop:
    def __init__(self, relay: Relay, listener: Listener) -> None:
        self._relay = relay
        self._listener = listener
        self._search_at = 0.0
        self._should_look = True
        self._passes_to_pause = _BUSY_AFTER_PASSES

    def run_once(self) -> float:
        """One pass, including the wait for the next."""
        if time.monotonic() >= self._search_at:
            self._search_at = time.monotonic() + self._relay.search_period
            try:
                self._relay.search()
            except Exception:
                self._should_look = True  # a pass that only waits would count as a recovery
                raise
        found = self._relay.run_once() if self._should_look else 0
        if self._should_look and self._relay.has_more:
            return 0.0
        self._should_look = self._is_busy(found) or self._wait()
        return _FOLLOW_AFTER if self._should_look and self._listener.follows() else 0.0

    def _is_busy(self, found: int) -> bool:
        if not (self._should_look and self._listener.wait(_BUSY_WITHIN)):
            self._passes_to_pause = max(self._passes_to_pause, _BUSY_AFTER_PASSES)
            return False
        if found == 1 and self._passes_to_pause == 0:
            self._passes_to_pause = _PASSES_AFTER_A_VAIN_PAUSE
        elif found > 1:
            self._passes_to_pause = min(self._passes_to_pause, _BUSY_AFTER_PASSES)
        self._passes_to_pause = max(self._passes_to_pause - 1, 0)
        if self._passes_to_pause == 0:
            time.sleep(_GATHER_FOR)
        return True

    def _wait(self) -> bool:
        poll = _POLL_WHILE_LISTENING if self._listener.is_listening else _POLL
        longest = max(0.0, min(poll, self._search_at - time.monotonic()))
        due_in = self._relay.seconds_until_due()
        if due_in is None or due_in > longest:
            return self._listener.wait(longest)
        # What is due now and was not taken is locked by someone else, so do not spin on it.
        self._listener.wait(max(due_in, 0.01))
        return True
