"""What goes through Celery's queue in Redis, seen from outside the system."""

import base64
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager

QUEUE = "celery"
_PUSH = re.compile(rf"[LR]PUSH {QUEUE} ", re.IGNORECASE)
_TASK_ID = re.compile(r"correlation_id\W+([0-9a-f-]{36})")
_LAST_WORDS = "the count is over"


@contextmanager
def counting_pushes(redis):
    """Gives how often each task id was put into the queue. It is whole when the block ends."""
    pushes = Counter()

    def count(monitor):
        for entry in monitor.listen():
            if _PUSH.match(entry["command"]):
                pushes.update(_TASK_ID.findall(entry["command"]))
            elif entry["command"].endswith(_LAST_WORDS):
                return

    with redis.monitor() as monitor:
        counter = threading.Thread(target=count, args=[monitor], daemon=True)
        counter.start()
        yield pushes
        redis.echo(_LAST_WORDS)
        counter.join()


class LostMessage:
    """Taken out of the queue. At `place` 0 it would have been delivered next, and at 1 last."""

    def __init__(self, redis, place):
        self._redis, taken = redis, None
        while taken is None or not redis.lrem(QUEUE, 1, taken):
            taken = redis.lindex(QUEUE, -1 - int(place * (redis.llen(QUEUE) - 1)))
        message = json.loads(taken)
        self._task_id = message["headers"]["id"].encode()
        self._effect = b"%d " % json.loads(base64.b64decode(message["body"]))[0][0]

    def is_back(self):
        """In the queue, or through it already."""
        return any(self._task_id in each for each in self._redis.lrange(QUEUE, 0, -1)) or any(
            each.startswith(self._effect) for each in self._redis.lrange("effects", 0, -1)
        )
