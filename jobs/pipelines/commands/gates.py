"""Runs a pipeline's gates, in a checkout of the work that no test has touched."""

from collections.abc import Iterator
from contextlib import ExitStack

from ..evidence import Purpose, Tree, Trial
from ..judge.wording import last_words
from .bench import Bench, Site
from .changes import DIFF

_LONGEST_REASON = 2000


def run_gates(site: Site, base: str, head: str) -> Iterator[Trial]:
    """All run, so that a worker hears every objection at once."""
    if not site.spec.gates:
        return
    with ExitStack() as stack:
        diff = site.scratch(stack) / "work.diff"
        with diff.open("wb") as file:
            file.writelines(site.mirror.git.stream(*DIFF, base, head))
        bench = Bench(site, stack, Tree.HEAD, head)
        for name, command in site.spec.gates.items():
            status, problem = None, bench.problem
            if problem is None:
                ending = site.launcher.run(name, command, bench.git.folder, diff_file=diff)
                said = last_words(site.launcher.output.ending(), _LONGEST_REASON)
                status, problem = ending.status, ending.complaint
                if problem and said:
                    problem += f". Its output ends: {said}"
            yield Trial(
                Tree.HEAD, status, (), head, problem, purpose=Purpose.GATE, subjects=(name,)
            )
