"""Python imports this at start on a host whose clock is wrong.

libfaketime 0.9.10 shifts the deadline of `clock_nanosleep` even when it is told to leave the
monotonic clock alone, which breaks `time.sleep`. A relative wait is not affected.
"""

import time
from select import select


def sleep(seconds):
    select([], [], [], seconds)


time.sleep = sleep
