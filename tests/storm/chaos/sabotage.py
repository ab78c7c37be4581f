"""Ways to break Onceproof on purpose, to see that the storm's judge notices."""

from dataclasses import replace


def _retry_blindly():
    """As bare Celery does: an attempt that was cut off simply runs again."""
    from onceproof.jobs.operations import endings
    from onceproof.jobs.operations.endings import Ending

    honest = endings.after_attempt
    endings.after_attempt = lambda record, policy, failure: honest(
        record,
        policy,
        failure
        if failure.ending is Ending.REFUSED
        else replace(failure, ending=Ending.NOT_APPLIED),
    )


def _publish_once():
    from onceproof.models import outbox_writes

    outbox_writes.resend_abandoned = lambda *_: []


def _share_tokens():
    from onceproof.jobs.execution import guard, pack

    guard.own_token = pack.own_token = lambda request: request


def _run_misfits():
    from onceproof.jobs.execution import claim

    claim._misfit = lambda _: None


def _undo_forwards():
    from onceproof.jobs.execution.workflows.replay import Replay

    honest = Replay.in_order_of_starting
    Replay.in_order_of_starting = lambda replay: honest(replay)[::-1]


SABOTAGES = {
    "undo-forwards": _undo_forwards,
    "retry-blindly": _retry_blindly,
    "publish-once": _publish_once,
    "share-tokens": _share_tokens,
    "run-misfits": _run_misfits,
}


def commit(name):
    if name:
        SABOTAGES[name]()
