"""Writes down, through Celery's own hooks, each delivery and each answer to a caller."""

import secrets
import time

from celery import signals
from celery.backends.redis import RedisBackend

from onceproof.jobs.liveness.leases import request_token
from onceproof.models import transitions
from onceproof.models.transitions import write_receipt_and_claim as _write_receipt_and_claim
from onceproof.tasks.messages.notes import notes_of


def watch(app, diary):
    """Before Onceproof is added to the app, since that builds on its backend."""

    def answered(task_id, state, result):
        told = result if state == "SUCCESS" else type(result).__name__
        diary.record("answered", task_id=task_id, state=state, told=told)

    class WitnessedBackend(RedisBackend):
        """The storm erases Redis, so results cannot be collected from there afterwards."""

        def store_result(self, task_id, result, state, *args, **kwargs):
            stored = super().store_result(task_id, result, state, *args, **kwargs)
            answered(task_id, state, result)
            return stored

        def get_task_meta(self, task_id, *args, **kwargs):
            """A copy leaves an answer alone whose worker died before it could write it down."""
            meta = super().get_task_meta(task_id, *args, **kwargs)
            if app.current_worker_task and meta["status"] == "SUCCESS":
                answered(task_id, "SUCCESS", meta["result"])
            return meta

        def on_task_call(self, producer, task_id):
            """Nobody waits for a result here."""

    app._get_backend = lambda: WitnessedBackend(app=app, url=app.conf.result_backend)

    _watch_deliveries(app, diary)


def _watch_deliveries(app, diary):
    claimed_early = {}

    def begin(keys, request):
        delivery, clock = secrets.token_hex(6), time.monotonic()
        # That clock is the same on every host, unlike the time of day.
        diary.record("began", delivery=delivery, clock=clock, keys=keys, request=request)
        return delivery, clock

    def write_receipt_and_claim(*args, **kwargs):
        """The delivery of a pack's member begins with its claim, ahead of Celery's signal."""
        claimant, following = args[3], args[5]
        request = f"{request_token(claimant.token)} {following.task_id}"
        claimed_early[request] = witnessed = begin([following.key], request)
        written, claimed = _write_receipt_and_claim(*args, **kwargs)
        if claimed is None:
            del claimed_early[request]
            diary.record("ended", delivery=witnessed[0], seconds=0)
        return written, claimed

    transitions.write_receipt_and_claim = write_receipt_and_claim

    @signals.task_prerun.connect(weak=False)
    def began(task, args, **_):
        if task.app is app:
            token = notes_of(task.request).get("token")
            request = token and f"{token} {task.request.id}"
            early = claimed_early.pop(request, None)
            task.request.witnessed = early or begin(_keys(task.name, args), request)

    @signals.task_postrun.connect(weak=False)
    def ended(task, **_):
        if task.app is app:
            delivery, since = task.request.witnessed
            diary.record("ended", delivery=delivery, seconds=round(time.monotonic() - since, 3))


def _keys(task, args):
    if task.startswith("onceproof.") and len(args) == 4:
        return ["run:{}:{}:{}".format(*args[1:])]
    return [key for key in args[:1] if isinstance(key, str)]
