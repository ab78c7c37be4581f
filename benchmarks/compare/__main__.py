import argparse
import os
import platform
from pathlib import Path

from . import flow, restores, sections, workflows
from .chart import draw
from .contenders import (
    BARE,
    BOTH_ON_DEFAULTS,
    DBOS,
    DBOS_STEP,
    DELAYED,
    GROUPS,
    IDEMPOTENT,
    ONCEPROOF,
    PGQUEUER,
    PROCRASTINATE,
    SENDERS,
    UNDER_KEYS,
    WITH_RESULTS,
)
from .figures import Figures
from .release import release
from .sections import AT_ONCE, DELAY, DRAIN, ENQUEUE, GROUP, LATENCY, PIPELINES, SCALE
from .stage import BENCHMARKS, shared_postgres

SECTIONS = {
    section.__name__: section
    for section in (
        sections.drain,
        sections.enqueue,
        sections.latency,
        sections.kills,
        sections.delay,
        sections.behind_slow,
        sections.losses,
        sections.copies,
        sections.groups,
        sections.pipelines,
        sections.concurrency,
        sections.scale,
        sections.memory,
        workflows.steps,
        workflows.signals,
        workflows.sleepers,
        workflows.replay,
        flow.outage,
        flow.bad_jobs,
        flow.rates,
        flow.long_line,
        restores.restore,
        release,
        sections.settings,
    )
}
RATIOS = (
    *((DRAIN, ONCEPROOF.label, other.label) for other in (BARE, PROCRASTINATE, DBOS, DBOS_STEP)),
    (DRAIN, WITH_RESULTS.label, PROCRASTINATE.label),
    (DRAIN, *(one.label for one in BOTH_ON_DEFAULTS), "at least 1.3"),
    (DRAIN, ONCEPROOF.label, PGQUEUER.label, "at least 0.45"),
    (DRAIN, IDEMPOTENT.label, PGQUEUER.label, "at least 1"),
    (DRAIN, UNDER_KEYS[0].label, BARE.label, "at least 0.5"),
    (DRAIN, UNDER_KEYS[1].label, BARE.label, "at least 1.5"),
    (ENQUEUE, AT_ONCE, ONCEPROOF.label, "at least 10"),
    (ENQUEUE, ONCEPROOF.label, PROCRASTINATE.label),
    (LATENCY, ONCEPROOF.label, PROCRASTINATE.label),
    (LATENCY, DELAYED.label, PROCRASTINATE.label),
    *((ENQUEUE, ours.label, bare.label, "at least 0.9") for ours, bare in SENDERS),
    *((DELAY, ours.label, bare.label, "at least 0.9") for ours, bare in SENDERS),
    (GROUP, *(one.label for one in GROUPS)),
    (PIPELINES, ONCEPROOF.label, BARE.label),
    (SCALE, "a million stored", "few stored", "at least 0.9"),
    (SCALE, "ten times the backlog", "few stored", "at least 0.9"),
)

parser = argparse.ArgumentParser(
    prog="./dev bench",
    description="Measures on private servers. Use a Linux machine that is doing nothing else.",
    epilog="\n".join(f"{name:13}{section.__doc__}" for name, section in SECTIONS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: the first four")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--jobs", type=int, default=3000, help="the size of a backlog")
parser.add_argument("--long-run", type=int, default=200_000, help="operations, for memory")
parser.add_argument(
    "--large", type=int, default=100_000, help="losses, groups, sleepers, long_line"
)
parser.add_argument("--backlog", type=int, default=5000, help="for outage; a fifth for bad_jobs")
parser.add_argument("--longest", type=int, default=5000, help="steps, for replay")
parser.add_argument("--hold", type=float, default=40, help="seconds of waiting, for copies")
parser.add_argument("--only", nargs="+", metavar="MODULE", help="modules of compare/systems")
parser.add_argument("--chart", type=Path, default=BENCHMARKS.parent / "build" / "bench.png")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"no section {min(unknown)!r}; they are: {', '.join(SECTIONS)}")

figures = Figures()
with shared_postgres() as postgres:
    for name in options.sections or list(SECTIONS)[:4]:
        SECTIONS[name](postgres, figures, options)

print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
for compared in RATIOS:
    figures.add_ratios(*compared)
print(figures.table(), end="\n\n")
if draw(figures, options.chart):
    print(f"Chart: {options.chart.resolve()}")
