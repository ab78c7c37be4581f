"""Takes a report out of a sandbox."""

import os
from pathlib import Path


def collect(written: Path, report: Path, checkout: Path) -> None:
    """Out here, a link would reach files that the command could not. Those links are dropped."""
    if not os.path.lexists(written):
        return
    os.replace(written, report)
    roots = (checkout.resolve(), report.parent.resolve() / report.name)

    def is_dropped(path: str) -> bool:
        leaves = not any(map(Path(os.path.realpath(path)).is_relative_to, roots))
        if leaves := leaves and os.path.islink(path):
            os.unlink(path)
        return leaves

    if not is_dropped(str(report)):
        for parent, _, names in os.walk(report):
            for name in names:
                is_dropped(os.path.join(parent, name))
