"""What a command pipeline costs: ./dev run python benchmarks/pipelines.py

Each figure is a whole todo, from `add` to `done`, on one solo worker with a private, durable
Postgres and Redis. The commands are lines of shell, so nearly all of the time is the pipeline's.
A backlog runs first, on four processes; the argument `backlog` runs only that.
Memory is read from /proc, so this needs Linux.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from celery import Celery

from onceproof import Onceproof
from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.redis import LocalRedis

TESTS = 100_000
FILES = 100
BACKLOG, MAX_ACTIVE = 20, 2
MIB = 1024 * 1024

# It changes the source and a test, so the verifier runs on all four trees.
FIX = "echo 'return a + b' > source; echo 'assert add(1, 2) == 3' > tests/new"
# The new test fails wherever the source is still the base's.
VERIFY = """
if test -e tests/new && test "$(cat source)" != 'return a + b'
then cp "$1.failing" "$0"; exit 1; fi
if test -e tests/new; then cp "$1.passing" "$0"; else cp "$1.base" "$0"; fi
"""


def write_reports(stem: Path, tests: int) -> None:
    cases = "".join(
        f'<testcase classname="tests.test_{n // 100}" name="test_case_{n}" time="0.001"/>\n'
        for n in range(tests - 1)
    )
    new = '<testcase classname="tests.new" name="test_add">{}</testcase>'
    extras = {"base": "", "passing": new.format(""), "failing": new.format("<failure/>")}
    for name, extra in extras.items():
        stem.with_suffix(f".{name}").write_text(f"<testsuite>{cases}{extra}</testsuite>")


def write_pipelines(folder: Path) -> Path:
    repository = folder / "shop"
    (repository / "tests").mkdir(parents=True)
    (repository / "source").touch()
    for number in range(FILES - 1):
        (repository / "tests" / f"old_{number}").write_text(f"assert {number}\n" * 100)
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.test"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Begin"]):
        subprocess.run(["git", *arguments], cwd=repository, check=True)
    (folder / "reports").mkdir()
    write_reports(folder / "reports" / "small", 10)
    write_reports(folder / "reports" / "large", TESTS)

    pipelines = {
        "small": (FIX, "small", "fail-to-pass"),
        "one-report": (FIX, "large", "checks"),
        "four-reports": (FIX, "large", "fail-to-pass"),
        "loud": (f"{FIX}; yes a line of output | head -c {1024 * MIB}", "small", "fail-to-pass"),
    }
    pipelines["backlog"] = pipelines["small"]
    lines = []
    for name, (worker, reports, proof) in pipelines.items():
        table: dict[str, object] = {
            "repo": str(repository),
            "worker": ["sh", "-c", worker],
            "verifier": ["sh", "-c", VERIFY, "{report}", str(folder / "reports" / reports)],
            "sandbox.readable": ["reports"],
            "proof": proof,
        }
        if name == "backlog":
            # Its own set-up, so that it cannot use the baseline of `small`.
            table |= {"max_active": MAX_ACTIVE, "setup": [["true"]]}
        lines += [f"[pipelines.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (folder / "onceproof.toml").write_text("\n".join(lines))
    return folder / "onceproof.toml"


@contextmanager
def stack(*pool: str) -> Iterator[tuple[Onceproof, int]]:
    """A client, and the process id of the worker."""
    with ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = opened.enter_context(LocalPostgres()), opened.enter_context(LocalRedis())
        os.environ.update(
            ONCEPROOF_DATABASE_URL=postgres.url,
            ONCEPROOF_PIPELINE_FILE=str(write_pipelines(folder)),
            CELERY_BROKER_URL=redis.url,
            CELERY_RESULT_BACKEND=redis.url,
        )
        once = Onceproof(Celery())
        once.migrate()
        celery = [sys.executable, "-m", "celery", "-q", "-A", "onceproof.standalone"]
        worker = opened.enter_context(
            subprocess.Popen([*celery, "worker", *pool, "--loglevel=ERROR"], cwd=folder)
        )
        opened.callback(worker.terminate)
        yield once, worker.pid


def seconds_until_done(once: Onceproof, pipeline: str) -> float:
    todo = once.todos.wait(once.todos.add("Fix add", pipeline).key, timeout=600)
    if todo.state != "done":
        sys.exit(f"{pipeline} ended {todo.state}:\n{todo.comments[-1].text}")
    return (todo.updated_at - todo.created_at).total_seconds()


def report_time(once: Onceproof, pipeline: str, repeats: int, what: str) -> None:
    times = [seconds_until_done(once, pipeline) for _ in range(repeats)]
    spread = f"median of {repeats}, {min(times):.2f} to {max(times):.2f}"
    print(f"{what}: {statistics.median(times):.2f} s ({spread})", flush=True)


def report_backlog(once: Onceproof) -> None:
    keys = [once.todos.add("Fix add", "backlog").key for _ in range(BACKLOG)]
    todos = [once.todos.wait(key, timeout=600) for key in keys]
    if failed := [todo for todo in todos if todo.state != "done"]:
        sys.exit(f"The backlog ended {failed[0].state}:\n{failed[0].comments[-1].text}")
    printed = (once._runtime.pipelines.inspection.output(key) for key in keys)
    baselines = sum(
        any(piece.step == "baseline" and "$ " in piece.text for piece in pieces)
        for pieces in printed
    )
    lead = (todos[4].runs[0].evidence[0].ended_at - todos[0].updated_at).total_seconds()
    took = (max(todo.updated_at for todo in todos) - todos[0].created_at).total_seconds()
    print(f"{BACKLOG} todos, {MAX_ACTIVE} at a time: {took:.1f} s; baselines run: {baselines}")
    print(f"The first was done {lead:.1f} s before the fifth was prepared", flush=True)
    if baselines != 1 or lead < 0:
        sys.exit("That misses the target: one baseline, and the first before the fifth.")


def memory(pid: int, field: str) -> float:
    [kib] = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024


def main() -> None:
    with stack("--pool=prefork", "--concurrency=4") as (once, _):
        report_backlog(once)
    if sys.argv[1:] == ["backlog"]:
        return
    with stack("--pool=solo") as (once, pid):
        seconds_until_done(once, "small")  # The worker starts, and makes its mirror.
        report_time(once, "small", 9, f"Four trees of a repository of {FILES} files")

        before, started = memory(pid, "VmRSS"), time.monotonic()
        seconds_until_done(once, "loud")
        growth, took = memory(pid, "VmHWM") - before, time.monotonic() - started
        print(
            f"A command prints 1 GiB: the worker's peak is {growth:.1f} MiB higher ({took:.1f} s)"
        )

        report_time(once, "one-report", 3, f"One report of {TESTS:,} tests")
        report_time(once, "four-reports", 3, f"Four reports of {TESTS:,} tests")


if __name__ == "__main__":
    main()
