"""A real `celery worker` process."""

import signal
import sys

from onceproof.config.local.child import Child
from support.waiting import PATIENCE, eventually


class Worker(Child):
    """Signals reach the whole process group, as when a host dies or stalls."""

    def __init__(self, name, app, *, folder, env, pool, concurrency, args, prefix, is_stock):
        self.hostname = f"{name}@test"
        self._ready_file = folder / f"{name}.ready"
        command = [
            *(*prefix, sys.executable, "-P", "-m", "celery", "-A", app, "worker"),
            *(f"--hostname={self.hostname}", f"--pool={pool}", f"--concurrency={concurrency}"),
            *(() if is_stock else ("--without-gossip", "--without-mingle", "--without-heartbeat")),
            *("--loglevel=INFO", "--include=support.announce_ready", *args),
        ]
        env = {**env, "WORKER_READY_FILE": str(self._ready_file)}
        super().__init__(name, command, log=folder / f"{name}.log", cwd=folder, env=env)

    def wait_ready(self):
        self.wait_until(self._ready_file.exists)
        return self

    def freeze(self):
        self.signal_group(signal.SIGSTOP)

    def thaw(self):
        self.signal_group(signal.SIGCONT)

    def begin_warm_stop(self):
        self.signal_leader(signal.SIGTERM)

    def warm_stop(self):
        self.begin_warm_stop()
        return self.wait_exit()

    def wait_exit(self, timeout=PATIENCE):
        eventually(lambda: not self.running, f"{self.name} to exit", timeout=timeout)
        return self.exit_status

    def wait_for_log(self, text):
        eventually(lambda: text in self.output(), f"{text!r} in the log of {self.name}")
