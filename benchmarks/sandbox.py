"""What the sandbox adds to one command. Exits 1 unless that is under 50 ms.

    python benchmarks/sandbox.py [--commands 100]

It needs no server. Commands with and without the sandbox take turns, with this shell's PATH.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from onceproof.config.pipeline_file import CommandPipeline
from onceproof.config.settings import Settings
from onceproof.jobs.pipelines.commands.launcher import Launcher
from onceproof.jobs.pipelines.evidence import Role
from onceproof.jobs.pipelines.judge.proofs import Proof
from onceproof.jobs.pipelines.runner import Order
from onceproof.tasks.pipelines.from_file import workspace_of

BUDGET_MS = 50
TODO_ID = "0123456789abcdef"


def milliseconds(workspace, *, sandbox):
    """With a new launcher, as each step has, so that checking the sandbox counts too."""
    spec = CommandPipeline(repo="host:shop", worker=["true"], verifier=["true"], sandbox=sandbox)
    order = Order(assignment=SimpleNamespace(todo=SimpleNamespace(id=TODO_ID)), proof=Proof())
    started = time.perf_counter()
    launcher = Launcher(spec, workspace, order)
    ending = launcher.run(Role.WORKER, spec.worker, workspace.worktree(TODO_ID))
    if ending.complaint:
        sys.exit(launcher.with_last_words(f"The command {ending.complaint}"))
    return 1000 * (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--commands", type=int, default=100)
    commands = parser.parse_args().commands
    with tempfile.TemporaryDirectory() as folder:
        workspace = workspace_of(Settings(workspace=Path(folder)))
        workspace.worktree(TODO_ID).mkdir()
        first = milliseconds(workspace, sandbox=True)
        pairs = [
            (milliseconds(workspace, sandbox=False), milliseconds(workspace, sandbox=True))
            for _ in range(commands)
        ]
    without, within = map(statistics.median, zip(*pairs, strict=True))
    print(f"Median of {commands} commands: {without:.1f} ms without, {within:.1f} ms within.")
    print(f"The sandbox adds {within - without:.1f} ms. The budget is {BUDGET_MS} ms.")
    print(f"A process's first command, which searches PATH and /etc, took {first:.0f} ms.")
    sys.exit(within - without >= BUDGET_MS)


if __name__ == "__main__":
    main()
