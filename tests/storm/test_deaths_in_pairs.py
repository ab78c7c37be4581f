"""The storm's pair of deaths, played once and in order, on default settings."""

from functools import partial
from types import SimpleNamespace

import pytest

from storm.chaos.facts import handed_on
from storm.chaos.fleet import APP, Post
from storm.chaos.pair import kill_pair
from storm.chaos.timing import DEFAULTS
from support.waiting import eventually


@pytest.mark.parametrize(("sabotage", "effects"), [(None, 1), ("share-tokens", 2)])
def test_a_request_that_is_handed_on_is_applied_once_unless_tokens_are_shared(
    sandbox, sabotage, effects
):
    sandbox.env |= DEFAULTS.env()
    module = sandbox.load(APP)
    outside, diary = module.outside, module.outside.diary
    site = SimpleNamespace(prefix=(), env=lambda: {"STORM_SABOTAGE": sabotage})
    post = Post(sandbox, "prefork", site, is_stock=True)
    post.start()

    def send(key):
        module.once.enqueue(module.app.tasks["mail"].s(key, 0, None, None))

    def hand_out():
        send("second")
        inspect = module.app.control.inspect([post.worker.hostname], limit=1)
        eventually(lambda: any((inspect.reserved() or {}).values()), "the pool to have it")

    with diary.hold(f"{post.name} before the effect", first=1) as gate:
        send("first")
        kill = partial(kill_pair, post, diary, gate.wait_for_arrival())
        kill(hand_out=hand_out, wait_for=lambda gate: gate.wait_for_arrival())
    # Only the process that it was handed to lives to end its delivery. The first job's may end too.
    diary.wait_for("ended")
    outside.provider.wait_for("second", effects)
    assert handed_on(diary.entries()) == 1
    assert outside.provider.count("second") == effects
