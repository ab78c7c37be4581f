"""Plain tasks for `lint`. Its servers do not exist."""

from celery import Celery, Task, current_task, shared_task
from celery.exceptions import Reject

from onceproof import Onceproof

app = Celery("careless", broker="redis://127.0.0.1:1")
once = Onceproof(app)


class Insistent(Task):
    def on_failure(self, *_):
        self.retry()


class Patient(Task):
    autoretry_for = (OSError,)


def back_off(seconds, task):
    task.retry(countdown=seconds)


@app.task(autoretry_for=(OSError,))
def bad_autoretry(): ...


@app.task(base=Patient)
def bad_inherited_autoretry(): ...


@app.task(base=Insistent)
def bad_retry_in_handler(): ...


@app.task(bind=True)
def bad_retry(task):
    task.retry()


@app.task
def bad_retry_by_name():
    bad_retry_by_name.retry()


@app.task
def bad_retry_of_current_task():
    current_task.retry()


@app.task(bind=True)
def bad_retry_in_helper(self):
    back_off(5, self)


@app.task
def bad_requeue():
    raise Reject("later", requeue=True)


@shared_task(acks_late=True)
def bad_late_ack(): ...


@app.task(acks_late=True, unguarded=" ")
def bad_blank_reason(): ...


@app.task(acks_late=True, unguarded=True)
def bad_no_reason(): ...


@app.task(acks_late=True, unguarded="It only reads.")
def excused(): ...


@app.task(bind=True)
def fine(self, client):
    """Never calls self.retry()."""
    client.retry()
    raise Reject("never", requeue=False)


@once.task(effect="idempotent", autoretry_for=(OSError,))
def guarded(): ...
