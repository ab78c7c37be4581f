"""Memory follows a slice, not the batch or the page. The budgets are scaled down, with the data."""

import contextlib
import datetime as dt
import json
import threading
import tracemalloc

import psycopg
import pytest

from onceproof import KeyConflict, SetupError
from onceproof.jobs.base.sharing import sharing
from onceproof.jobs.outbox import enqueue
from onceproof.models import slices
from onceproof.models.postgres import pool
from onceproof.models.postgres.statement import Statement
from onceproof.tasks.cli.entry import main
from support.commands import Commands

COUNT, SIZE = 100, 100_000
ALL = COUNT * SIZE
BLOB = "." * SIZE
SLICE = 3 * SIZE + 5_000


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    for module, name in (
        (slices, "SLICE_BYTES"),
        (enqueue, "_HELD_BYTES"),
        (enqueue, "_FIRST_STATEMENT_BYTES"),
    ):
        monkeypatch.setattr(module, name, SLICE)


@pytest.fixture(scope="module")
def loaded(module_sandbox):
    return module_sandbox.load("apps.bulky")


@pytest.fixture
def bulky(loaded, module_sandbox):
    module_sandbox.sql("DELETE FROM {schema}.outbox; DELETE FROM {schema}.operations")
    return loaded


def measured(function):
    """What it returned, the most memory that it took, and how much of that it kept."""
    tracemalloc.start()
    try:
        result = function()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return result, peak, kept


@pytest.mark.parametrize("when", [None, dt.date(2030, 1, 1)], ids=["plain", "read back"])
def test_a_large_batch_takes_little_memory_whether_it_is_new_or_not(bulky, module_sandbox, when):
    bulky.once.enqueue_many([bulky.store.s(-1, "", when)])
    batch = [bulky.store.s(n, f"{n}{BLOB}", when=when) for n in range(COUNT)]
    for is_new in (True, False):
        operations, peak, _ = measured(lambda: bulky.once.enqueue_many(batch))
        assert peak < ALL / 3
        assert [(it.created, it.args, it.kwargs) for it in operations] == [
            (is_new, list(call.args), call.kwargs) for call in batch
        ]
    assert bulky.once.operations.get("store:99").args == [99, f"99{BLOB}"]
    whole = """
        SELECT count(*) FROM {schema}.operations JOIN {schema}.outbox USING (key)
        WHERE body = arguments AND envelope::jsonb ? 'v' AND length(body) > %s
    """
    assert module_sandbox.sql(whole, [SIZE]) == [(COUNT,)]


def test_a_large_batch_keeps_the_order_that_it_was_given_in(bulky, module_sandbox):
    batch = [bulky.ordered.s(n, blob=BLOB) for n in (7, 3, 9, 1, 8, 2, 6, 0)]
    keys = [(it.key,) for it in bulky.once.enqueue_many(batch)]
    assert module_sandbox.sql("SELECT key FROM {schema}.operations ORDER BY id") == keys
    assert module_sandbox.sql("SELECT key FROM {schema}.outbox ORDER BY since, id") == keys


def test_a_large_batch_is_all_or_nothing_in_a_callers_transaction(bulky, module_sandbox):
    bulky.once.enqueue(bulky.store.s(9, "first"))
    with psycopg.connect(module_sandbox.database_url) as session:
        with pytest.raises(KeyConflict, match="blob differs"):
            bulky.once.enqueue_many([bulky.store.s(n, BLOB) for n in range(10)], session=session)
        bulky.once.enqueue_many([bulky.store.s(n, BLOB) for n in range(10, 20)], session=session)
    stored = {it.key: it.args[1] for it in bulky.once.operations.list()}
    assert stored == {"store:9": "first", **{f"store:{n}": BLOB for n in range(10, 20)}}


def test_large_batches_with_common_keys_in_opposite_orders_do_not_deadlock(bulky):
    batch, created = [bulky.store.s(n, BLOB) for n in range(30)], []
    together = threading.Barrier(2)

    def send(calls):
        together.wait()
        created.append(sum(it.created for it in bulky.once.enqueue_many(calls)))

    senders = [threading.Thread(target=send, args=[calls]) for calls in (batch, batch[::-1])]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert sorted(created) == [0, 30]


@pytest.mark.parametrize(
    ("copy", "original"),
    [
        ([1, 0.0, "a"], [True, -0.0, b"a"]),
        ([[1]], [(1,)]),
        ({"1": 2}, {1: 2}),
        ({"a": 1, "b": None}, {"b": None, "a": 1}),
        ({"a": None}, {}),
    ],
)
def test_sharing_never_changes_what_a_worker_will_see(copy, original):
    assert repr(sharing(copy, original)) == repr(copy)


def test_a_page_takes_little_memory_beyond_what_it_returns(bulky):
    bulky.once.enqueue_many([bulky.store.s(n, BLOB if n % 10 else "") for n in range(COUNT)])
    bulky.once.operations.list(limit=1)
    page, peak, kept = measured(bulky.once.operations.list)
    assert [it.args for it in page] == [[n, BLOB if n % 10 else ""] for n in range(COUNT)][::-1]
    assert peak - kept < ALL / 3


def printed(bulky, tmp_path, line):
    """The most memory that a command takes, and its output."""
    Commands(bulky)(f"{line} --help")
    with (tmp_path / "out").open("w") as out, contextlib.redirect_stdout(out):
        words = ["-A", bulky.__name__, *line.split()]
        _, peak, _ = measured(lambda: main(words, standalone_mode=False))
    return peak, (tmp_path / "out").read_text()


def test_ops_list_holds_one_large_value_at_a_time(bulky, tmp_path):
    bulky.once.enqueue_many([bulky.store.s(n, blob=BLOB) for n in range(COUNT)])
    peak, table = printed(bulky, tmp_path, f"ops list --limit {COUNT}")
    assert peak < ALL / 3
    assert len(table.splitlines()) == COUNT + 1
    peak, text = printed(bulky, tmp_path, f"ops list --json --limit {COUNT}")
    assert peak < ALL / 3
    assert [it["kwargs"] for it in json.loads(text)] == [{"blob": BLOB}] * COUNT
    assert text == json.dumps(json.loads(text), indent=2) + "\n"


def test_ops_show_holds_one_steps_result_at_a_time(bulky, tmp_path):
    bulky.book(1, COUNT, SIZE)
    peak, text = printed(bulky, tmp_path, "ops show book:1 --json")
    assert peak < ALL / 3
    assert [step["result"] for step in json.loads(text)["steps"]] == [BLOB] * COUNT
    assert text == json.dumps(json.loads(text), indent=2) + "\n"


def test_lists_of_reviews_hold_few_subjects_at_a_time(bulky, module_sandbox, tmp_path):
    module_sandbox.sql(
        """INSERT INTO {schema}.reviews (key, version, kind, state, subject)
        SELECT 'sign:' || n, 1, 'operation', 'open', %s FROM generate_series(1, %s) n""",
        [BLOB, COUNT],
    )
    bulky.once.reviews.list(limit=1)
    page, peak, kept = measured(bulky.once.reviews.list)
    assert [review.subject for review in page] == [BLOB] * COUNT
    assert peak - kept < ALL / 3
    peak, text = printed(bulky, tmp_path, f"reviews list --json --limit {COUNT}")
    assert peak < ALL / 3
    assert [review["subject"] for review in json.loads(text)] == [BLOB] * COUNT


def test_a_list_of_todos_holds_few_requests_at_a_time(bulky):
    for number in range(COUNT):
        bulky.once.todos.add("Read", body=BLOB, pipeline="noop", key=f"t{number}")
    found, peak, _ = measured(bulky.once._runtime.pipelines.inspection.summaries)
    assert len(found) == COUNT
    assert peak < ALL * 2 / 3
    assert [todo.body for todo in bulky.once.todos.list()] == [BLOB] * COUNT


def test_a_statement_that_is_too_large_is_not_taken_for_an_outage(bulky, monkeypatch):
    database = bulky.once._runtime.database
    with pytest.raises(SetupError, match="too large for Postgres"):
        database.run(Statement("SELECT repeat('x', 2000000000)"))
    monkeypatch.setattr(pool, "_LARGEST_STATEMENT", SIZE)
    with pytest.raises(SetupError, match=r"too large for Postgres: it has .* bytes"):
        bulky.once.enqueue(bulky.store.s(0, BLOB))
    assert bulky.once.operations.get("store:0") is None
