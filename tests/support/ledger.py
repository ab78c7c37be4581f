"""What really happened, recorded outside the code under test, and gates to hold a body at."""

import hashlib
import json
import os
import time
from collections import Counter
from pathlib import Path

from support.waiting import PATIENCE, eventually


class Ledger:
    """An append-only file, so it outlasts any killed process and any flushed server."""

    def __init__(self, folder=None):
        """With no folder, the ledger of the sandbox that is running this app."""
        self.folder = Path(folder or os.environ["LEDGER_FOLDER"])
        self._effects = self.folder / "effects"

    def record(self, name, /, **details):
        entry = {"name": name, "pid": os.getpid(), "at": time.time(), **details}
        _append(self._effects, json.dumps(entry))

    def entries(self, name=None):
        entries = map(json.loads, _lines(self._effects))
        return [entry for entry in entries if name in (None, entry["name"])]

    def count(self, name=None):
        return len(self.entries(name))

    def counts(self, prefix=""):
        return Counter(e["name"] for e in self.entries() if e["name"].startswith(prefix))

    def wait_for(self, name, count=1, *, timeout=PATIENCE):
        eventually(lambda: self.count(name) >= count, f"{count} of {name!r}", timeout=timeout)
        return self.entries(name)

    def hold(self, name, *, first=None):
        """Close a gate: to everyone, or only to the `first` few who reach it."""
        gate = Gate(self.folder, name)
        gate.close(first)
        return gate

    def checkpoint(self, name):
        """For a task's body: wait here while the test holds the gate of this name."""
        Gate(self.folder, name).pass_through()


class Gate:
    def __init__(self, folder, name):
        self.name = name
        stem = hashlib.sha256(name.encode()).hexdigest()
        self._bar = folder / f"{stem}.closed"
        self._arrivals = folder / f"{stem}.arrivals"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    def close(self, first):
        self._arrivals.write_text("")
        draft = self._bar.with_suffix(".draft")
        draft.write_text(json.dumps(first))
        draft.replace(self._bar)

    def release(self):
        self._bar.unlink(missing_ok=True)

    def arrivals(self):
        """The process id of each body that has reached the gate while it was closed."""
        return [int(line) for line in _lines(self._arrivals)]

    def wait_for_arrival(self, count=1, *, timeout=PATIENCE):
        """Return the process id of arrival number `count`."""
        what = f"arrival {count} at {self.name!r}"
        eventually(lambda: len(self.arrivals()) >= count, what, timeout=timeout)
        return self.arrivals()[count - 1]

    def pass_through(self):
        try:
            first = json.loads(self._bar.read_text())
        except FileNotFoundError:
            return
        line = f"{os.getpid():10}"
        place = _append(self._arrivals, line) // (len(line) + 1)
        while (first is None or place <= first) and self._bar.exists():
            time.sleep(0.01)


def _append(path, line):
    """Return where the line ends. One write in append mode never mixes with another."""
    with path.open("ab", buffering=0) as file:
        file.write(f"{line}\n".encode())
        return file.tell()


def _lines(path):
    # What follows the last newline is still being written.
    return path.read_text().split("\n")[:-1] if path.exists() else []
