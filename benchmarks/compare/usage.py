"""What processes have used, as Linux reports it."""

import os
from contextlib import suppress
from pathlib import Path


def cpu_seconds(pid):
    """Of a process and all that it has started, running or ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return own + sum(map(cpu_seconds, children_of(pid)))
    return 0.0


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def resident_mib(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20
