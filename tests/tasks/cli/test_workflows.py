"""The commands show a workflow as it is, and allow just what the library does."""

import re

import pytest

from support.commands import Commands
from support.trips import Trips

DOCTOR = "doctor --ignore durability --ignore eviction --ignore workers"
FAR_YEAR = re.compile(r"\b3\d{3}-\d\d-\d\d|\d,\d{3} d\b")


@pytest.fixture(scope="module")
def trips(module_sandbox):
    trips = Trips(module_sandbox)
    module_sandbox.worker("apps.trips", pool="threads", concurrency=2)
    return trips


@pytest.fixture(scope="module")
def run(trips):
    return Commands(trips.module)


def statuses(run, key):
    return [
        (it["name"], it["status"]) for it in run.json("ops", "show", key)["workflow"]["entries"]
    ]


def choices(run, key):
    return {it["action"]: it["command"] for it in run.json("ops", "show", key)["next"]}


def test_waiting_is_no_backlog_and_nothing_stuck(trips, run, module_sandbox):
    def waiting():
        return run.json("status")["waiting"]

    before = waiting()
    trips.waiting("idle")
    trips.module.visa.delay("idle")
    trips.waits("visa:idle", "the next try of the step 'apply'")
    assert waiting() == {"workflows": before["workflows"] + 2, "steps": before["steps"] + 1}
    module_sandbox.sql("""
        UPDATE {schema}.operations SET created_at = now() - interval '9 days',
            updated_at = now() - interval '9 days' WHERE key LIKE '%:idle%';
        UPDATE {schema}.outbox SET created_at = now() - interval '9 days' WHERE key LIKE '%:idle'
    """)
    for exact in ("", "--exact"):
        status = run.json(f"status {exact}")
        outbox = status["outbox"]
        assert (status["stuck"], outbox["due"], outbox["oldest_due_seconds"]) == ([], 0, None)
        assert outbox["scheduled"] == status["waiting"]["workflows"]
    told = run("status").stdout
    assert re.search(r"Waiting +\d+ workflows and \d+ steps? of the pending", told)
    assert "to publish" not in told
    assert module_sandbox.sql("SELECT * FROM {schema}.due_work()") == []
    assert run.json(DOCTOR)["ok"]
    assert "waits for the signal 'paid'" in run("ops list --prefix trip:idle").stdout
    assert re.search(r"#apply +retrying +The next try is at 2", run("ops show visa:idle").stdout)


def test_show_draws_steps_sleeps_and_signals_in_order_with_no_endless_date(trips, run):
    trips.ledger.record("break trip:1#upgrade")
    key = trips.waiting(1)
    assert "For now it waits for the signal 'paid'" in run("ops", "signal", key, "payed").stdout
    assert statuses(run, key) == [
        *[("flight", "done"), ("settling", "slept"), ("hotel", "done")],
        *[("upgrade", "passed_over"), ("apologise", "done")],
        *[("paid", "waiting"), ("payed", "early")],
    ]
    told, shape = run("ops", "show", key).stdout, run.json("ops", "show", key)
    assert "It waits for the signal 'paid', with no time-out." in told
    assert (shape["due_at"], shape["workflow"]["waits_until"]) == (None, None)
    assert not FAR_YEAR.search(told + str(shape) + run("status").stdout + run("events").stdout)

    run.paste(choices(run, key)["signal"])
    trips.waits(key, "the end of the sleep 'until departure'")
    assert re.search(
        r"(?s)sleep 'until departure', until .*Due .* \(in 29 d\)", run("ops", "show", key).stdout
    )
    assert ("paid", "received") in statuses(run, key)


def test_step_that_was_passed_cannot_be_retried(trips, run):
    trips.ledger.record("break trip:2#upgrade")
    step = f"{trips.waiting(2)}#upgrade"
    assert "never runs again" in run("ops", "show", step).stdout
    assert list(choices(run, step)) == ["show"]
    assert "gone on without it" in run("ops", "retry", step, "--dry-run", status=1).stderr


def test_signal_says_whether_it_was_delivered_repeated_late_or_after_the_end(trips, run):
    key = trips.waiting(3, timeout=0.01)
    late = run("ops", "signal", key, "paid", status=1)
    assert "came too late" in late.stderr
    assert run.json("ops", "signal", key, "paid", status=1)["outcome"] == "late"
    assert "Delivered" in run("ops", "signal", key, "reminded", '"declined"', "--by", "ada").stdout
    again = run.json("ops", "signal", key, "reminded", "--data", "7")
    assert (again["outcome"], "from ada" in again["message"]) == ("repeated", True)
    assert (trips.ending(key), set(trips.answers(key))) == ("aborted", {"declined"})
    assert "has ended aborted" in run("ops", "signal", key, "other", status=1).stderr
    assert ("paid", "timed_out") in statuses(run, key)


def test_bad_signal_is_refused_and_delivers_nothing(trips, run):
    key = trips.waiting(4)
    for words, status, why in [
        ((key, "paid", "{"), 2, "not JSON"),
        ((key, "paid", "NaN"), 2, "not JSON"),
        ((key, "paid", "null", "--data", "1"), 2, "once"),
        ((key, ""), 2, "name"),
        ((key, "paid", f'"{"x" * 2**20}"'), 1, "larger than"),
        ((f"{key}#flight", "paid"), 1, "takes no signal"),
        (("trip:none", "paid"), 1, "No operation"),
    ]:
        assert why in run("ops", "signal", *words, status=status).stderr
    assert statuses(run, key)[-1] == ("paid", "waiting")


def test_signal_data_is_masked_escaped_and_bounded(trips, run):
    key = trips.waiting(5, password="hunter2-hunter2")
    signal = trips.once.operations.signal
    signal(key, "{x}", {"token": "t0p", "said": "hunter2-hunter2 \x9b\u202e"})
    signal(
        key,
        "large",
        {"cvv": "t0p", "said": "hunter2-hunter2", "text": "y" * 50_000},
        by="\u202e{x}",
    )
    told, shape = run("ops", "show", key).stdout, run.json("ops", "show", key)
    assert not re.search("t0p|hunter2", told + str(shape))
    assert not re.search("\x9b|\u202e", told)
    assert len(told) < 5_000
    assert shape["workflow"]["entries"][-1]["data"]["text"] == "y" * 50_000


def test_cancel_of_a_waiting_workflow_is_a_success_and_so_is_its_repeat(trips, run):
    key = trips.waiting(6)
    assert "then ends aborted" in run("ops", "cancel", key).stdout
    assert (trips.ending(key), trips.undone(key)) == ("aborted", ["hotel", "flight"])
    assert "It is aborted" in run("ops", "cancel", key).stdout
    assert statuses(run, key) == [
        *[("flight", "undone"), ("settling", "slept"), ("hotel", "undone")],
        *[("upgrade", "stands"), ("paid", "cut_short")],
    ]
    assert re.search(r"Why undone +It was cancelled", run("ops", "show", key).stdout)
    assert key in [it["key"] for it in run.json("ops list --state aborted")]
    assert run.json("ops forget --state aborted --prefix trip:6 --yes")["selected"] == [key]
    assert run.json("ops", "show", key)["workflow"]["undoing"] is None


def test_failed_undo_is_found_under_that_name(trips, run):
    key = trips.with_failed_undo(7)
    assert re.search(r"an undo has failed.*\n.*\n.*The undo 'trip:", run("status").stdout)
    assert "An undo has failed in" in run(DOCTOR).stdout
    told = run("ops", "show", key).stdout
    assert "an undo has failed" in told
    assert "the card was declined" in told
    assert statuses(run, key)[:3:2] == [("flight", "stands"), ("hotel", "undo_failed")]
    assert list(choices(run, key)) == ["show", "retry"]
    assert list(choices(run, f"{key}#hotel#undo")) == [
        "applied",
        "run_again",
        "not_applied",
        "show",
    ]
    assert "Settle the step" in run("ops", "resolve", key, "applied", status=1).stderr


@pytest.mark.parametrize(
    ("trip", "command", "hotel", "undone"),
    [
        ("a", "resolve {key}#hotel#undo applied", "undone", ["flight"]),
        ("b", "resolve --prefix {key} not_applied", "stands", ["flight"]),
        ("c", "resolve --prefix {key} --state failed run_again", "undone", ["hotel", "flight"]),
        ("d", "retry {key}", "undone", ["hotel", "flight"]),
        ("e", "retry --prefix {key}", "undone", ["hotel", "flight"]),
        ("f", "retry {key}#hotel#undo", "undone", ["hotel", "flight"]),
    ],
)
def test_failed_undo_is_settled_alone_or_in_bulk(trips, run, trip, command, hotel, undone):
    key = trips.with_failed_undo(trip)
    trips.ledger.record(f"mend {key}#hotel#undo")
    assert len(run.json(f"ops {command.format(key=key)} --yes")["changed"]) == 1
    assert (trips.ending(key), trips.undone(key)) == ("aborted", undone)
    assert ("hotel", hotel) in statuses(run, key)


def test_workflow_that_is_stuck_undoing_cannot_be_applied(trips, run):
    left, mended = trips.stuck_undoing("stuck-1"), trips.stuck_undoing("stuck-2")
    assert list(choices(run, left)) == ["run_again", "not_applied"]
    refused = run.json("ops resolve --prefix trip:stuck applied --dry-run", status=1)
    assert (refused["selected"], len(refused["refused"])) == ([], 2)
    assert "remaining steps stand" in run("ops", "resolve", left, "not_applied", "-y").stdout
    trips.ledger.record(f"mend {mended} code")
    run("ops", "resolve", mended, "run_again", "-y")
    assert (trips.ending(left), trips.undone(left)) == ("aborted", [])
    assert (trips.ending(mended), trips.undone(mended)) == ("aborted", ["hotel", "flight"])


def test_cancel_undoes_a_failed_workflow_and_no_other_failure(trips, run):
    keys = [trips.with_changed_code(f"old-{n}") for n in (1, 2)]
    trips.module.notify.delay(1)
    assert trips.ending("notify:1") == "failed"
    assert "only for" in run("ops cancel notify:1", status=1).stderr
    for key in keys:
        trips.ledger.record(f"mend {key} code")
    run.paste(choices(run, keys[0])["cancel"])
    assert run.json("ops cancel --state failed --yes")["selected"] == keys[1:]
    for key in keys:
        assert (trips.ending(key), trips.undone(key)) == ("aborted", ["hotel", "flight"])
