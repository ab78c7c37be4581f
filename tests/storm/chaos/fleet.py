"""The storm's workers. Each has a post, where a new one is started when it dies."""

import itertools
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from onceproof import Unavailable
from storm.chaos.kinds import COROUTINES
from storm.deploy import OLD

APP = "storm.chaos.app"
POOLS = {"prefork": 4, "threads": 8, "gevent": 12, "solo": 1}
_STARTS_BEFORE_GIVING_UP = 5
_numbers = itertools.count(1)
_naming = threading.Lock()


class Post:
    def __init__(self, sandbox, pool, site, release=OLD, *, is_stock=False):
        """`site` is where it stands: its `env()`, its `prefix`, and how to `cut_off` it.

        A stock worker has gossip, mingle and Celery's heartbeat on, as it has by default.
        """
        self.name = f"{pool}{next(_numbers)}"
        self.pool, self.site, self.release, self._is_stock = pool, site, release, is_stock
        self.busy = threading.Lock()  # one fault at a time, so that pauses do not add up
        self.exits = 0  # that nobody asked for
        self.worker = None
        self._sandbox = sandbox

    def start(self):
        queues = ["celery", self.name, *([] if self.pool == "gevent" else [COROUTINES])]
        for tries_left in reversed(range(_STARTS_BEFORE_GIVING_UP)):
            with _naming:
                self.worker = self._sandbox.worker(
                    APP,
                    pool=self.pool,
                    concurrency=POOLS[self.pool],
                    args=["--loglevel=WARNING", f"--queues={','.join(queues)}"],
                    env={**self.site.env(), "STORM_POST": self.name, "STORM_RELEASE": self.release},
                    prefix=self.site.prefix,
                    wait=False,
                    is_stock=self._is_stock,
                )
            try:
                self.worker.wait_ready()
            except Unavailable:
                self.worker.kill()
                self.exits += 1
                if not tries_left:
                    raise
            else:
                return

    def revive(self):
        """As a process manager would."""
        if self.worker is None:
            self.start()
        elif not self.worker.running:
            self.exits += 1
            self.worker.kill()
            self.start()

    def children(self):
        pid = self.worker.pid
        with suppress(OSError):
            listed = Path(f"/proc/{pid}/task/{pid}/children").read_text()
            return [int(child) for child in listed.split()]
        return []

    def kill_a_child(self, pick, preferred):
        """False if it has none at this moment."""
        with suppress(OSError):
            if children := self.children():
                victim = preferred if preferred in children else children[pick % len(children)]
                os.kill(victim, signal.SIGKILL)
                return True
        return False
