"""Waits on a condition, so that no test has to sleep and hope."""

import time

# Generous, because it costs nothing when all is well and machines are often busy.
PATIENCE = 60
# For a time limit that must run out, but only once something has begun. Stop at the first that did.
GROWING_LIMITS = (1, 4, 16, PATIENCE)


def eventually(condition, what=None, *, timeout=PATIENCE):
    """Return the first true value of `condition()`. It may also use `assert`, and return True."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        try:
            seen = condition()
        except AssertionError as failure:
            seen = failure
        else:
            if seen:
                return seen
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or 'a condition'}; saw {seen!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
