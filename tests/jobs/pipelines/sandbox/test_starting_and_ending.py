"""A sandbox that cannot start, and how commands end in one."""

import fcntl
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from onceproof.config.local import bubblewrap, conda
from onceproof.jobs.pipelines.processes import process
from onceproof.jobs.pipelines.runner import CannotStart, Stopped
from support.hosts import FORBIDDEN, shell, write
from support.programs import needs
from support.sandbox import TESTS
from support.waiting import GROWING_LIMITS


def test_where_the_kernel_forbids_it_a_run_is_refused_with_the_fix(host, monkeypatch):
    folder = write(host.folder / "bin/bwrap", FORBIDDEN, 0o755).parent
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    with pytest.raises(CannotStart, match=r"No permissions.*user namespaces.*sandbox = false"):
        host.todo(sandbox=True)
    assert host.todo(sandbox=False).work("date > new").succeeded


@needs("bwrap")
def test_without_one_on_path_bubblewrap_is_conda_forges(tmp_path, monkeypatch):
    (tmp_path / "bubblewrap").mkdir()
    (tmp_path / "bubblewrap/bwrap").symlink_to(shutil.which("bwrap"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(conda, "programs", lambda package, _: tmp_path / package)
    assert bubblewrap.program() == tmp_path / "bubblewrap/bwrap"


@needs("bwrap")
@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (shell("exit 137"), "exited 137"),
        (shell("kill -9 $$"), "was killed by SIGKILL"),
        (shell("kill -9 $PPID", "exit 3"), "exited 3"),
        (["no-such-program"], "could not start 'no-such-program' (No such file or directory)"),
        (["./calc.py"], "could not start './calc.py' (Permission denied)"),
        # The lifeline and the lock are not the command's to use.
        (shell("readlink /proc/1/fd/* || exit $(ls /proc/self/fd | wc -l)"), "exited 4"),
    ],
)
def test_an_ending_is_told_as_it_was(host, command, complaint):
    assert host.todo().verify(command=command)[0] == complaint


@needs("bwrap")
@pytest.mark.parametrize("ending", ["exit", "cancel", "timeout"])
def test_no_daemon_outlives_its_command(host, ending):
    todo = host.todo(timeout=60)
    lock = todo.worktree.folder / "lock"
    daemon = ("exec 9> new", "flock 9", "setsid sleep 120 &", "mv new lock")
    if ending == "cancel":
        with pytest.raises(Stopped):
            todo.work(*daemon, "sleep 120", should_stop=lock.exists)
    elif ending == "timeout":
        for seconds in GROWING_LIMITS:
            todo = host.todo(timeout=seconds)
            assert todo.work(*daemon, "sleep 120").problem == f"timed out after {seconds} s"
            if (lock := todo.worktree.folder / "lock").exists():
                break
    else:
        assert todo.work(*daemon).succeeded
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_silence_ends_a_command_and_output_keeps_it_going(host, monkeypatch):
    # The command is the clock, so the machine's speed has no say: each byte is a second.
    todo = host.todo(idle_timeout=2)
    file = todo.worktree.folder / "clock"
    clock = SimpleNamespace(monotonic=lambda: file.stat().st_size if file.exists() else 0)
    monkeypatch.setattr(process, "time", clock)
    found = todo.work(
        "for n in $(seq 0 24); do echo >> clock; printf '%s ' $n; sleep 0.02; done",
        "while :; do echo >> clock; sleep 0.1; done",
    )
    assert found.problem.startswith("printed nothing for 2 s (idle_timeout). Its output ends: 0 1")
    assert found.problem.endswith("23 24")


AS_A_USER = """
import pathlib, sys
from support.hosts import Host
from support.repositories import FIX
todo = Host(pathlib.Path(sys.argv[1])).todo()
found = todo.work(FIX, "test ! -e ../../../local/env -a ! -e ~/.ssh/id", "git commit -qam Fix")
print(found.problem, todo.verify("id -u", "grep -c 'a + b' calc.py"))
"""


@needs("bwrap", "unshare")
def test_it_works_for_a_user_who_is_not_root(host):
    user = ["unshare", "--map-user=1234", "--map-group=1234"]
    env = {**os.environ, "PYTHONPATH": str(TESTS)}
    said = subprocess.check_output([*user, sys.executable, "-c", AS_A_USER, host.folder], env=env)
    assert said.decode() == "None (None, '1234\\n1')\n"
