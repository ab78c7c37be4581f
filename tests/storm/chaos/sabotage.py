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
    from onceproof.models import outbox_relay

    outbox_relay.resend_abandoned = lambda *_: []


def _share_tokens():
    from onceproof.jobs.execution import guard, pack

    guard.own_token = lambda request: request
    pack.Pack._new_token = staticmethod(guard.own_token)


def _run_misfits():
    from onceproof.jobs.execution import claim

    claim._misfit = lambda _: None


def _undo_forwards():
    from onceproof.jobs.execution.workflows.replay import Replay

    honest = Replay.in_order_of_starting
    Replay.in_order_of_starting = lambda replay: honest(replay)[::-1]


def _ignore_gates():
    """No pause, rate or earlier run holds anything back."""
    from onceproof.jobs.execution.checks import Checks, Verdict
    from onceproof.jobs.outbox import relay
    from onceproof.models import transitions
    from onceproof.models.flow import gates
    from onceproof.models.postgres.statement import Statement

    claim = transitions._CLAIM_AS_SEEN._sql.replace(gates.IS_NOT_PAUSED, "%(task)s::text <> ''")
    transitions._CLAIM_AS_SEEN = Statement(claim)
    Checks.run = lambda _: Verdict.GO
    relay.hold_at_gates = lambda *_, **__: set()


def _give_up_seats():
    from onceproof.models import transitions

    setattr(transitions, *without_order())


def without_order():
    """A statement's name, and a form in which an ordered operation leaves its seat to retry."""
    from onceproof.models import transitions
    from onceproof.models.postgres.statement import Statement

    check = '"ordered":true'
    statements = {name: it for name, it in vars(transitions).items() if isinstance(it, Statement)}
    [name] = [name for name, it in statements.items() if check in it._sql]
    return name, Statement(statements[name]._sql.replace(check, "never"))


def _imagine_restores():
    from onceproof.models.flow import restores

    restores.fate = lambda *_: restores.Fate.LOST


SABOTAGES = {
    "ignore-gates": _ignore_gates,
    "give-up-seats": _give_up_seats,
    "imagine-restores": _imagine_restores,
    "undo-forwards": _undo_forwards,
    "retry-blindly": _retry_blindly,
    "publish-once": _publish_once,
    "share-tokens": _share_tokens,
    "run-misfits": _run_misfits,
}


def commit(name):
    if name:
        SABOTAGES[name]()
