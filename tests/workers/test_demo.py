"""The whole tour runs in test_installing.py. Here are the ways for it to end early."""

import signal

from support.waiting import eventually

WITH_A_BROKEN_PROMISE = """
from onceproof.tasks.cli.entry import main
from onceproof.tasks.demo import tour

tour._play = lambda stage, narrator: narrator.expect("charges", 2, 1)
main(["demo"])
"""


def test_demo_exits_non_zero_when_a_promise_fails(sandbox):
    done = sandbox.run("python", "-c", WITH_A_BROKEN_PROMISE)
    assert done.returncode == 1
    assert "FAILED  charges: 2, and not 1" in done.stdout


def test_interrupted_demo_leaves_nothing_and_never_touched_the_users_servers(sandbox):
    temporary = sandbox.folder / "temporary"
    temporary.mkdir()
    demo = sandbox.spawn("onceproof", "demo", env={"TMPDIR": temporary})
    demo.wait_until(lambda: "1. " in demo.output())
    assert any(temporary.iterdir())
    demo.signal_group(signal.SIGINT)
    eventually(lambda: not demo.running, "the demo to end")
    assert (demo.exit_status, "Traceback" in demo.output()) == (1, False)
    assert list(temporary.iterdir()) == []
    assert sandbox.sql("SELECT 1 FROM pg_namespace WHERE nspname LIKE 'once%'") == []
    assert sandbox.redis.dbsize() == 0
