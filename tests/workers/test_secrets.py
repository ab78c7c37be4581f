"""Every secret in these tests begins with LEAK, and that word must turn up nowhere."""

from unittest import mock

import pytest
import redis
from celery import uuid

from support.commands import Commands
from support.flower import Flower
from support.sending import straight
from support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def logins(module_sandbox):
    return module_sandbox.load("apps.logins")


@pytest.fixture(scope="module")
def flower(module_sandbox, logins):
    """It lacks the tasks' code."""
    return Flower(module_sandbox, app="onceproof.standalone")


@pytest.fixture(scope="module")
def worker(module_sandbox, flower):
    args = ["--task-events", "--loglevel=DEBUG"]
    worker = module_sandbox.worker("apps.logins", pool="prefork", args=args)
    flower.wait_ready()
    return worker


@pytest.fixture(scope="module")
def stranger(module_sandbox):
    """The command line, without the tasks' code."""
    return Commands(module_sandbox.load("apps.orders"))


def shown(run, *lines):
    return "".join(run(f"{line} {how}").stdout for line in lines for how in ("", "--json"))


def test_no_text_is_shown_of_a_task_whose_parameters_nobody_has_named(logins, stranger):
    call = logins.app.signature("elsewhere", (7, "LEAK-1"), countdown=3600)
    logins.once.enqueue(call, key="elsewhere")
    assert stranger.json("ops show elsewhere")["args"] == [7, "[redacted]"]


@pytest.mark.parametrize("way", ["direct", "enqueue", "by_name"])
def test_named_secrets_are_masked_wherever_a_call_is_shown(logins, worker, flower, stranger, way):
    args, kwargs = (way, "LEAK-2"), {"options": {"db": [{"password": "LEAK-3"}], "port": 5432}}
    eventually(lambda: flower.row(logins.login.delay("first", "LEAK-1").id), "Flower to listen")
    if way == "enqueue":
        task_id = logins.once.enqueue(logins.login.s(*args, **kwargs)).task_id
    elif way == "direct":
        task_id = straight(logins.login.s(*args, **kwargs)).id
    else:
        task_id = logins.app.send_task(logins.login.name, args, kwargs).id
    eventually(lambda: flower.row(task_id).get("result"), "the row")
    row, key = flower.row(task_id), f"login:{way}"
    assert (row["args"], "5432" in row["kwargs"]) == (f"('{way}', '[redacted]')", True)
    assert stranger.json("ops", "show", key)["args"] == [way, "[redacted]"]
    page = flower.get("/operation", key=key).text
    assert "5432" in page
    lines = f"ops show {key}", "ops list", "events"
    told = shown(stranger, *lines) + shown(Commands(logins), *lines)
    assert "LEAK" not in f"{row} {page} {told} {worker.output()}"
    operation = logins.once.operations.get(key)
    assert (operation.args[1], operation.result["token"]) == ("LEAK-2", "LEAK-result")


def publish(logins, task, args, **how):
    """With as few headers as a sender in another language may give."""
    task_id = uuid()
    with logins.app.producer_or_acquire() as producer:
        headers = {"task": task, "id": task_id}
        body = args, {"options": {"token": "LEAK-2"}}, {}
        producer.publish(body, routing_key="celery", headers=headers, **how)
    return logins.app.AsyncResult(task_id)


@pytest.mark.parametrize(
    ("task", "args", "serializer", "state"),
    [
        ("apps.logins.login", ["bare", "LEAK-1"], "json", "SUCCESS"),
        ("apps.logins.login", ["pickled", "LEAK-1"], "pickle", "FAILURE"),
        ("nobodys", ["https://bob:LEAK-1@pay.test"], "json", "FAILURE"),
    ],
)
def test_celery_logs_no_secret_of_a_whole_message(logins, worker, task, args, serializer, state):
    result = publish(logins, task, args, serializer=serializer)
    eventually(result.ready, "its answer")
    assert result.state == state
    assert result.id in worker.output()
    assert "LEAK" not in worker.output()


@pytest.mark.parametrize("place", ["worker", "outbox"])
def test_inspect_shows_no_secret_of_a_waiting_call(logins, worker, place):
    call = logins.login.s(place, "LEAK-1", {"token": "LEAK-2"}).set(countdown=3600)
    task_id = (straight(call) if place == "worker" else call.delay()).id

    def listed():
        told = (logins.app.control.inspect(limit=1).scheduled() or {}).get(worker.hostname, [])
        assert "LEAK" not in str(told)
        return [each["request"]["args"] for each in told if each["request"]["id"] == task_id]

    assert eventually(listed, "the call") == [[place, "[redacted]", {"token": "[redacted]"}]]


@pytest.mark.parametrize("note", ["-----BEGIN PRIVATE KEY-----", 'password="', "a://b:"])
def test_no_value_of_a_reviewed_call_hides_another(logins, worker, flower, stranger, note):
    n = len(note)
    logins.pay.delay(n, note, "LEAK-1", {"password": "LEAK-2"}, "bob@bank", 900)
    review = eventually(lambda: logins.once.reviews.get(f"pay:{n}"), "the review")
    assert review.subject.endswith("account='bob@bank', cents=900)")
    assert stranger.json(f"reviews show pay:{n}")["subject"] == review.subject
    told = shown(stranger, "reviews list", f"reviews show pay:{n}", f"ops show pay:{n}", "events")
    page = flower.get("/operation", key=f"pay:{n}").text
    assert "cents=900" in page
    assert "LEAK" not in told + page + flower.get("/reviews").text


def test_a_reason_keeps_its_prose_and_code(logins, worker, stranger):
    reason = "Use Bearer authentication, and call connect(password=pw, user=settings.user)"
    logins.pay.delay(0, "", "", {}, "", 1)
    eventually(lambda: logins.once.reviews.get("pay:0"), "the review")
    logins.once.reviews.deny("pay:0", 1, "me", reason)
    assert stranger.json("reviews show pay:0")["reason"] == reason


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("failed", "TimeoutError"),
        ("retried", "TimeoutError"),
        ("packed", "TimeoutError"),
        ("unknown", "OutcomeUnknown"),
        ("keyless", "InvalidKey"),
    ],
)
def test_an_error_keeps_its_type_and_is_written_without_secrets(
    logins, worker, stranger, task, kind
):
    calls = [getattr(logins, task).s(n, "LEAK-word") for n in range(2)]
    if task == "packed":
        logins.once.enqueue_many(calls)
        ids = [logins.once.operations.get(f"packed:{n}").task_id for n in range(2)]
    else:
        with mock.patch.object(calls[0].type, "durable", False):
            ids = [logins.app.send_task(call.task, call.args).id for call in calls]
    for task_id in ids:
        error = logins.app.AsyncResult(task_id).get(timeout=PATIENCE, propagate=False)
        assert (type(error).__name__, "pay.test" in str(error)) == (kind, True)
    logins.login.delay("after", "").get(timeout=PATIENCE)  # Celery logs after it has stored
    with redis.Redis.from_url(logins.app.conf.result_backend) as backend:
        stored = [backend.get(f"celery-task-meta-{task_id}").decode() for task_id in ids]
    assert "LEAK" not in f"{stored} {worker.output()} {shown(stranger, 'ops list', 'events')}"


@pytest.mark.parametrize(
    ("n", "password", "padding"),
    [(1, "LEAK-it's", 0), (2, "LEAK " * 300, 0), (3, "LEAK-word", 100_000)],
    ids=["short", "cut", "large_call"],
)
def test_a_secret_that_a_result_repeats_is_not_shown(
    logins, worker, flower, stranger, n, password, padding
):
    eventually(lambda: flower.row(logins.login.delay("first", "LEAK-1").id), "Flower to listen")
    call, key = logins.echo.delay(n, password, "." * padding), f"echo:{n}"
    assert call.get(PATIENCE) == {"echo": f"said {password}"}
    assert logins.once.operations.get(key).result == {"echo": f"said {password}"}
    assert "said [redacted]" in eventually(lambda: flower.row(call.id).get("result"), "the row")
    assert stranger.json("ops", "show", key)["result"] == {"echo": "said [redacted]"}
    told = shown(stranger, "ops list", f"ops show {key}", f"ops show {key}#say")
    assert "LEAK" not in told + flower.get("/operation", key=key).text + worker.output()
