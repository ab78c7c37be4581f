"""Each check passes on the product, and goes red once its safeguard is taken out."""

import os
import signal

import pytest

from support.scene import APP
from support.waiting import eventually


def frozen_attempt_commits_nothing(scene, start):
    worker = start(pool="prefork", concurrency=2, lease_ttl=1.5)
    with scene.hold("after", "job") as gate:
        call = scene.enqueue("transactional", "job")
        pid = gate.wait_for_arrival()
        os.kill(pid, signal.SIGSTOP)
    call.ends("succeeded", [2])
    os.kill(pid, signal.SIGCONT)
    wait_for_answers(worker, call, 2)
    assert call.effects == [2], "applied twice"


def copy_that_finds_no_lease_runs_nothing(scene, start):
    worker = start(pool="threads", concurrency=2, lease_ttl=600)
    with scene.hold("after", "job") as gate:
        call = scene.enqueue("at_most_once", "job")
        gate.wait_for_arrival()
        scene.sandbox.redis.delete(scene.lease_name("job"))
        call.wait_for_message("sent")
        scene.sandbox.sql("UPDATE {schema}.outbox SET state = 'due'; NOTIFY {schema}")
        wait_for_answers(worker, call, 1)
    assert call.effects == [1], "applied twice"


def message_that_the_broker_lost_is_sent_again(scene, start):
    start(pool="solo", concurrency=1, lease_ttl=1)
    call = scene.enqueue("at_most_once", "job", queue="unheard")
    call.wait_for_message("sent")
    scene.sandbox.redis.flushdb()
    scene.wait_for_searches(8)
    assert scene.sandbox.redis.llen("unheard"), "lost"


def wait_for_answers(worker, call, count):
    answers = [f"{call.task_id}] {word}" for word in ("succeeded", "ignored")]
    eventually(lambda: sum(map(worker.output().count, answers)) >= count, f"{count} answers")


CHECKS = {
    "fence": frozen_attempt_commits_nothing,
    "claim's guard": copy_that_finds_no_lease_runs_nothing,
    "second publish": message_that_the_broker_lost_is_sent_again,
}


def starter(scene, module, **env):
    return lambda lease_ttl, **options: scene.sandbox.worker(
        module, env={"ONCEPROOF_LEASE_TTL": lease_ttl, **env}, **options
    )


@pytest.mark.parametrize("safeguard", CHECKS)
def test_check_passes_with_its_safeguard(scene, safeguard):
    CHECKS[safeguard](scene, starter(scene, APP))


@pytest.mark.parametrize("safeguard", CHECKS)
def test_check_fails_without_its_safeguard(scene, safeguard):
    with pytest.raises(AssertionError, match=r"^(applied twice|lost)\n"):
        CHECKS[safeguard](scene, starter(scene, "apps.sabotaged", TAKEN_OUT=safeguard))
