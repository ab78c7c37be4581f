import fcntl
import os
import signal
import subprocess
import sys

import pytest

from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.processes.output import Output
from onceproof.jobs.pipelines.processes.process import run_command
from onceproof.jobs.pipelines.runner import Stopped
from support.waiting import GROWING_LIMITS, eventually

# The command, a child and a daemon all ignore SIGTERM, and hold one lock for as long as any lives.
FAMILY = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
if os.fork() == 0:
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        open("ready", "w").close()
    time.sleep(120)
while not os.path.exists("ready"):
    time.sleep(0.01)
time.sleep(float(sys.argv[1]))
"""


def run(command, folder, timeout=60, **options):
    output = Output(Redactor(), 10_000)
    env = {"PATH": os.environ["PATH"]}
    return run_command(
        command, cwd=folder, env=env, timeout=timeout, output=output, **options
    ), output


def family(seconds):
    return [sys.executable, "-IS", "-c", FAMILY, str(seconds)]


def all_are_gone(folder):
    assert (folder / "ready").exists()
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_status_and_both_streams_are_recorded_and_there_is_no_input(tmp_path):
    ending, output = run(["sh", "-c", "cat; echo out; echo err >&2; exit 12"], tmp_path)
    assert (ending.status, ending.problem, output.text()) == (12, None, "out\nerr\n")


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["no-such-program"], "could not start 'no-such-program' (No such file or directory)"),
        (["sh", "-c", "kill -9 $$"], "was killed by SIGKILL"),
        (["sh", "-c", "sleep 0.2; kill -9 $PPID; sleep 120"], "was killed"),
    ],
)
def test_a_command_that_does_not_exit_by_itself_has_a_problem(tmp_path, command, problem):
    assert run(command, tmp_path)[0].problem == problem


def test_nothing_outlives_a_command_that_exits(tmp_path):
    assert run(family(0), tmp_path)[0].status == 0
    assert all_are_gone(tmp_path)


def test_nothing_outlives_a_time_out(tmp_path):
    for seconds in GROWING_LIMITS:
        ending, _ = run(family(120), tmp_path, timeout=seconds)
        assert ending.problem == f"timed out after {seconds} s"
        if (tmp_path / "ready").exists():
            break
    assert all_are_gone(tmp_path)


def test_nothing_outlives_a_cancel(tmp_path):
    with pytest.raises(Stopped):
        run(family(120), tmp_path, should_stop=(tmp_path / "ready").exists)
    assert all_are_gone(tmp_path)


def test_nothing_outlives_a_worker_that_is_killed_with_its_whole_group(tmp_path):
    script = f"""
from pathlib import Path
from onceproof.jobs.pipelines.processes.process import Output, run_command
from onceproof.jobs.base.redaction import Redactor
run_command({family(120)!r}, cwd=Path(), env={{}}, timeout=120, output=Output(Redactor(), 1000))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, process_group=0) as worker:
        try:
            eventually((tmp_path / "ready").exists, "the command to start")
            assert not all_are_gone(tmp_path)
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: all_are_gone(tmp_path), "the command's processes to end")
