import json
import pickle
import subprocess
import sys

import pytest
from celery import Celery, Task, shared_task

import onceproof
from onceproof import InvalidKey, Onceproof, OnceproofError, OnceTask, SetupError


def one(order): ...


def two(order, cents): ...


@pytest.fixture
def once():
    return Onceproof(Celery("shop", broker="memory://", set_as_current=False))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"effect": "exactly_once"}, "one of 'at_most_once'"),
        ({"efect": "idempotent"}, "Did you mean 'effect'"),
        ({"autoretry_for": (TimeoutError,)}, "not_applied_on.*idempotent.*reconcile"),
        ({"effect": "idempotent", "batch": 0}, "batch must be a whole number"),
        ({"effect": "idempotent", "batch": 5, "rate_limit": "1/s"}, "rate_limit"),
        ({"not_applied_on": ["TimeoutError"]}, "exception types"),
        ({"ignore_args": ["trase"]}, "ignore_args"),
        ({"settle_time": -1}, "settle_time"),
        ({"settle_time": None}, "settle_time"),
        ({"key_window": 0}, "key_window"),
        ({"reconcile": "look"}, "reconcile"),
        ({"reconcile": lambda a, b, c: None}, "must take the task's arguments"),
        ({"effect": "steps", "reconcile": lambda order: None}, "op.step"),
        ({"review": "yes"}, "True or False"),
        ({"review_timeout": 5}, "needs review=True"),
        ({"concurrency_limit": 2}, "needs a concurrency_key"),
        ({"acks_late": False}, "acks_late"),
    ],
)
def test_a_bad_option_is_refused_on_the_line_that_defines_the_task(once, options, complaint):
    with pytest.raises(SetupError, match=complaint):
        once.task(**options)(lambda order, trace=None: None)


def test_a_body_that_celery_would_not_run_is_refused(once):
    async def charge(order):
        yield

    with pytest.raises(SetupError, match="ordinary function"):
        once.task(charge)


def test_defining_tasks_does_not_finalise_the_app_or_need_a_server(once):
    @once.task(key="c:{order}", bind=True)
    def charge(self, order): ...

    once.events.subscribe("todo.done", charge)
    assert not once.app.finalized
    assert charge.acks_late


def test_the_apps_own_task_class_is_kept():
    class Audited(Task):
        audited = True

    once = Onceproof(Celery("shop", task_cls=Audited, set_as_current=False))
    task = once.task(one)
    assert task.audited
    assert isinstance(task, OnceTask)


def test_a_shared_task_is_checked_too_and_needs_an_onceproof():
    app = Celery("bare", set_as_current=False)
    with pytest.raises(InvalidKey):
        app.task(base=OnceTask, key="c:{typo}", lazy=False, shared=False)(one)

    @shared_task(base=OnceTask, key=lambda order: f"c:{order}", name="defining.shared")
    def charge(order): ...

    with pytest.raises(SetupError, match=r"Onceproof\(app\)"):
        app.tasks["defining.shared"](7)


def test_a_subscription_is_checked(once):
    guarded = once.task(name="guarded", lazy=False)(one)
    with pytest.raises(SetupError, match=r"Did you mean 'todo\.done'"):
        once.events.subscribe("todo.dnoe", guarded)
    with pytest.raises(SetupError, match=r"@once\.task"):
        once.events.subscribe(
            "todo.done", once.app.task(name="plain", shared=False, lazy=False)(one)
        )
    with pytest.raises(SetupError, match="one argument"):
        once.events.subscribe("todo.done", once.task(name="two", lazy=False)(two))


ERRORS = [
    kind
    for kind in vars(onceproof).values()
    if isinstance(kind, type) and issubclass(kind, OnceproofError)
]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_survive_the_result_backend_and_the_pool(kind):
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    error = kind("why", "denied") if kind is onceproof.OperationFailed else kind("why")
    said = "asked to wait 10 s" if kind is onceproof.Throttled else "why"
    stored = json.loads(json.dumps(backend.prepare_exception(error)))
    for copy in (backend.exception_to_python(stored), pickle.loads(pickle.dumps(error))):  # noqa: S301
        assert (type(copy), str(copy), vars(copy)) == (kind, said, vars(error))


def test_importing_and_defining_loads_only_what_a_web_process_needs():
    program = """
import sys, celery, onceproof
once = onceproof.Onceproof(celery.Celery("shop"))
once.task(key="c:{order}")(lambda order: None)
print(*sorted({name.partition(".")[0] for name in sys.modules}))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"alembic", "flower", "junitparser", "psycopg", "rich", "sqlalchemy", "tornado"}
    assert heavy.isdisjoint(loaded)
