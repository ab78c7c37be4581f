"""Writes down, through Celery's own hooks, each delivery and each answer to a caller."""

import os
import secrets
import time

from celery import signals
from celery.backends.redis import RedisBackend

from onceproof.jobs.liveness.leases import request_token
from onceproof.models import pack_transitions
from onceproof.models.pack_transitions import start_receipt_and_claim as _start_receipt_and_claim
from onceproof.models.pack_transitions import write_receipts_and_claim as _write_receipts_and_claim
from onceproof.tasks.messages.notes import notes_of
from onceproof.tasks.packs import running
from onceproof.tasks.worker.calls import current_pack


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

    _Deliveries(app, diary).watch()


class _Deliveries:
    """That of a pack's member lasts from its claim to its receipt, past Celery's two signals."""

    def __init__(self, app, diary):
        self._app, self._diary = app, diary
        self._claimed_early, self._under_way = {}, set()

    def watch(self):
        pack_transitions.start_receipt_and_claim = self._start_receipt_and_claim
        pack_transitions.write_receipts_and_claim = self._write_receipts_and_claim
        signals.task_prerun.connect(self._began, weak=False)
        signals.task_postrun.connect(self._ended, weak=False)
        # Those two only watch. A quarter of the processes behave as if they did more.
        running.has_apps_receivers = lambda *_: os.getpid() % 4 == 0

    def _start_receipt_and_claim(self, *args, **kwargs):
        requests = self._expect(args[3], [args[5]])
        reply = _start_receipt_and_claim(*args, **kwargs)
        return lambda: self._note_refused(requests, reply())

    def _write_receipts_and_claim(self, *args):
        requests = self._expect(args[2], args[4])
        return self._note_refused(requests, _write_receipts_and_claim(*args))

    def _expect(self, claimant, following):
        requests = {it.key: f"{request_token(claimant.token)} {it.task_id}" for it in following}
        for key, request in requests.items():
            if request not in self._under_way:
                self._claimed_early[request] = self._begin([key], request)
        return requests

    def _note_refused(self, requests, turnover):
        for key in requests.keys() - turnover.claimed.keys():
            if refused := self._claimed_early.pop(requests[key], None):
                self._diary.record("ended", delivery=refused[0], seconds=0)
        return turnover

    def _begin(self, keys, request):
        delivery, clock = secrets.token_hex(6), time.monotonic()
        # That clock is the same on every host, unlike the time of day.
        self._diary.record("began", delivery=delivery, clock=clock, keys=keys, request=request)
        return delivery, clock

    def _began(self, task, args, **_):
        if task.app is self._app:
            token = notes_of(task.request).get("token")
            request = token and f"{token} {task.request.id}"
            self._under_way.add(request)
            early = self._claimed_early.pop(request, None)
            task.request.witnessed = request, early or self._begin(_keys(task.name, args), request)

    def _ended(self, task, args, **_):
        if task.app is not self._app:
            return
        request, (delivery, since) = task.request.witnessed
        self._under_way.discard(request)

        def note():
            seconds = round(time.monotonic() - since, 3)
            self._diary.record("ended", delivery=delivery, seconds=seconds)

        pack, keys = current_pack.get(), _keys(task.name, args)
        pack.trail.after_receipt(keys[0], note) if pack and keys else note()


def _keys(task, args):
    if task.startswith("onceproof.") and len(args) == 4:
        return ["run:{}:{}:{}".format(*args[1:])]
    return [key for key in args[:1] if isinstance(key, str)]
