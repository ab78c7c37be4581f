import pytest

from onceproof.jobs.outbox.paces import NEVER_PACK, Paces, PackSizes


@pytest.fixture
def size_after(sandbox):
    runtime = sandbox.load("apps.packed").once._runtime

    def size_after(seconds, task="unasked", waiting=1000):
        paces = Paces(runtime.database, lambda: None)
        for each in seconds:
            paces.note(task, each)
        paces.report()
        return PackSizes(runtime.database, 30, runtime.definition_of).of(task, waiting)

    return size_after


def test_a_pack_holds_a_tenth_of_a_second_of_work_that_has_been_seen(size_after):
    assert size_after([0.001] * 15) == 1
    assert size_after([0.0001] * 16) == 100
    assert size_after([1 / 128] * 16) == 12
    assert size_after([0.05] * 16) == 1
    assert size_after([0.001] * 100 + [5.0]) == 1
    assert size_after([0.001] * 16 + [NEVER_PACK]) == 1


def test_a_short_backlog_is_spread_and_an_idle_system_packs_nothing(size_after):
    assert [size_after([0.001] * 16, waiting=count) for count in (1, 7, 8, 40)] == [1, 1, 2, 10]


def test_batch_asks_for_a_size_whatever_the_pace(size_after):
    assert [size_after([5.0] * 16, "together", count) for count in (1, 2)] == [1, 10]
    assert size_after([0.001] * 16, "alone") == 1
