"""Today's code beside the last release, which is taken from the repository's history."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from .contenders import BATCHED, ON_DEFAULTS, ONCEPROOF
from .stage import BENCHMARKS, side_by_side
from .turns import drains

RATE = "Drain beside the release, jobs/s"
SETUPS = {"default settings": ON_DEFAULTS, "results ignored": ONCEPROOF, "batch=50": BATCHED}


def release(postgres, figures, options):
    """Drain rate and CPU, beside the last release's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        version = _unpack_last_release(folder)
        for setup, contender in SETUPS.items():
            today = contender.but(f"today, {setup}")
            old = replace(contender, label=f"{version}, {setup}", source=folder)
            with side_by_side(postgres, (today, old)) as stages:
                is_old = [Path(stage.drive("source")).is_relative_to(folder) for stage in stages]
                if is_old != [False, True]:
                    raise SystemExit("The two sides do not each run their own code.")
                for who, drained in drains(stages, options.rounds, options.jobs):
                    figures.add(RATE, who.label, drained.rate)
                    for part in ("workers", "postgres"):
                        figures.add(f"CPU of {part}, ms a job", who.label, getattr(drained, part))
            figures.add_ratios(RATE, today.label, old.label, "at least 0.95")
            for part in ("workers", "postgres"):
                figures.add_ratios(f"CPU of {part}, ms a job", today.label, old.label)


def _unpack_last_release(folder):
    sys.path.append(str(BENCHMARKS.parent / "tests"))
    from upgrade.releases import RELEASES, lacking, unpack

    *_, (version, commit) = RELEASES.items()
    if absent := lacking(commit):
        raise SystemExit(f"The section `release` needs {absent}.")
    unpack(commit, folder)
    return version
