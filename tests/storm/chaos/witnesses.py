"""Writes down, through Celery's own hooks, each delivery and each answer to a caller."""

import secrets
import time

from celery import signals
from celery.backends.redis import RedisBackend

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

    @signals.task_prerun.connect(weak=False)
    def began(task, args, **_):
        if task.app is app:
            task.request.witnessed = secrets.token_hex(6), time.monotonic()
            diary.record(
                "began",
                delivery=task.request.witnessed[0],
                clock=task.request.witnessed[1],  # the same on every host, unlike the time of day
                keys=_keys(task.name, args),
                request=notes_of(task.request).get("token"),
            )

    @signals.task_postrun.connect(weak=False)
    def ended(task, **_):
        if task.app is app:
            delivery, since = task.request.witnessed
            diary.record("ended", delivery=delivery, seconds=round(time.monotonic() - since, 3))


def _keys(task, args):
    if task.startswith("onceproof.") and len(args) == 4:
        return ["run:{}:{}:{}".format(*args[1:])]
    return [key for key in args[:1] if isinstance(key, str)]
