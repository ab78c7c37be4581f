from celery import chord

from . import SETTINGS, effect
from .celery_app import new_app, run_worker

app = new_app()


@app.task
def job(number):
    effect(number)


@app.task(ignore_result=False)
def step(*_): ...


def prepare(): ...


def enqueue(number):
    if SETTINGS.get("pipelines"):
        (step.si() | chord([step.si()], step.si() | job.si(number))).delay()
    else:
        job.apply_async([number], countdown=SETTINGS.get("countdown"))


def enqueue_many(numbers):
    for number in numbers:
        enqueue(number)


def work(name):
    run_worker(app, name)
