"""The primitive, on bare rows: no worker is needed to move a member."""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import psycopg
import pytest

from onceproof import NotFound
from onceproof.jobs.admin.migrate import migrate
from onceproof.jobs.joins import members
from onceproof.jobs.joins.firing import Firing, Handler
from onceproof.models import joins
from onceproof.models.postgres.database import Database
from onceproof.models.postgres.statement import Statement
from support.waiting import eventually

NUMBERS = itertools.count()
RECORD = Statement("""
    INSERT INTO {schema}.operations (key, task, task_id, state, result)
    SELECT key, 't', key, %(state)s::text, %(result)s::text FROM unnest(%(keys)s::text[]) key
""")
MOVE = Statement("UPDATE {schema}.operations SET state = %(state)s::text WHERE key = %(key)s::text")


@pytest.fixture(scope="module")
def database(module_sandbox):
    database = Database(module_sandbox.database_url, module_sandbox.schema)
    migrate(database)
    yield database
    database.close()


@pytest.fixture
def connect(module_sandbox):
    opened = []

    def connect(isolation=None):
        opened.append(psycopg.connect(module_sandbox.database_url))
        opened[-1].isolation_level = isolation
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


class Scene:
    """One join of a kind of its own, and the calls that its handler got."""

    def __init__(self, database, needs_success=False):
        self.database, self.id, self.calls = database, f"join {next(NUMBERS)}", []
        self.handler = Handler(self.noting("fire"), self.noting("fail") if needs_success else None)
        joins.open_join(database, self.id, self.id, "payload")

    def noting(self, name):
        return lambda _, join, payload: self.calls.append((name, join.counts, payload))

    def add(self, count, state="running", result=None):
        keys = record(self.database, count, state, result)
        members.add(self.database, self.id, [(key, None) for key in keys])
        return keys

    def fire(self):
        firing = Firing(self.database, {self.id: self.handler})
        while firing.run_once():
            pass
        return [name for name, *_ in self.calls]

    @property
    def counts(self):
        return joins.read(self.database, self.id).counts


def record(database, count, state="running", result=None):
    keys = [f"op {next(NUMBERS)}" for _ in range(count)]
    database.run(RECORD, keys=keys, state=state, result=result)
    return keys


def move(executor, key, state):
    executor.run(MOVE, key=key, state=state)


def test_a_join_fires_once_when_it_is_closed_and_all_have_ended(database):
    scene = Scene(database)
    first, second = scene.add(2)
    scene.add(1, "cancelled")
    move(database, first, "failed")
    move(database, second, "outcome_unknown")
    assert joins.close(database, scene.id, None)
    assert scene.fire() == []
    move(database, second, "succeeded")
    scene.fire()
    assert scene.calls == [("fire", {"failed": 1, "succeeded": 1, "cancelled": 1}, "payload")]
    move(database, first, "succeeded")
    assert scene.fire() == ["fire"]
    assert scene.counts == {"succeeded": 2, "cancelled": 1}
    assert joins.payload_of(database, scene.id) is None


def test_a_join_waits_for_its_closing_and_for_its_size(database):
    scene = Scene(database)
    scene.add(1, "succeeded")
    assert scene.fire() == []
    joins.close(database, scene.id, 2)
    assert not joins.close(database, scene.id, 1)
    assert scene.fire() == []
    scene.add(1, "succeeded")
    assert scene.fire() == ["fire"]


def test_one_that_needs_success_fails_once_and_fires_after_a_retry(database):
    scene = Scene(database, needs_success=True)
    keys = scene.add(2)
    joins.close(database, scene.id, 2)
    for key in keys:
        move(database, key, "failed")
        assert scene.fire() == ["fail"]
    for key in keys:
        move(database, key, "succeeded")
    assert scene.fire() == ["fail", "fire"]


def test_a_place_keeps_its_member_until_it_is_replaced(database):
    scene, other = Scene(database), Scene(database)
    first, second = record(database, 2)
    assert members.add(database, scene.id, [(first, 1), (first, 0)]) == 2
    assert members.add(database, scene.id, [(second, 0)]) == 0
    members.add(database, other.id, [(first, 0)])
    move(database, first, "failed")
    assert (scene.counts, other.counts) == ({"failed": 2}, {"failed": 1})
    for _ in range(2):
        members.replace(database, scene.id, 0, second)
    move(database, first, "succeeded")
    assert scene.counts == {"running": 1, "succeeded": 1}
    assert [each.key for each in members.in_order(database, scene.id)] == [second, first]
    assert joins.places_of(database, first) == sorted([(scene.id, 1), (other.id, 0)])


def test_a_member_must_be_an_operation(database):
    scene = Scene(database)
    with pytest.raises(NotFound, match="'nobody'"):
        members.add(database, scene.id, [(record(database, 1)[0], 0), ("nobody", 1)])
    assert scene.counts == {}


def test_a_page_of_receipts_is_bounded_by_bytes(database):
    scene = Scene(database)
    keys = scene.add(5, "succeeded", "x" * 3_000_000)
    assert len(joins.members(database, scene.id, -1, 1000, 4_000_000)) == 2
    assert [each.key for each in members.in_order(database, scene.id)] == keys


def test_a_handler_that_raises_keeps_nothing_and_holds_no_other_up(database, caplog):
    broken, sound = Scene(database), Scene(database)

    def fire(transaction, *_):
        transaction.run(RECORD, keys=["half done"], state="pending", result=None)
        raise RuntimeError("no")

    for scene in (broken, sound):
        joins.close(database, scene.id, 0)
    Firing(database, {broken.id: Handler(fire), sound.id: sound.handler}).run_once()
    assert len(sound.calls) == 1
    assert "RuntimeError: no" in caplog.text
    database.run(RECORD, keys=["half done"], state="pending", result=None)
    joins.look_again(database, {broken.id: joins.read(database, broken.id).revision}, 0)
    assert broken.fire() == ["fire"]


@pytest.mark.parametrize("isolation", list(psycopg.IsolationLevel)[1:], ids=lambda each: each.name)
def test_members_that_end_in_open_transactions_do_not_wait_for_each_other(
    database, connect, isolation
):
    scene = Scene(database)
    sessions = {key: connect(isolation) for key in scene.add(3)}
    joins.close(database, scene.id, None)
    for key, session in sessions.items():
        session.execute("SET lock_timeout = '5s'")
        move(database.on(session), key, "succeeded")
    for session in sessions.values():
        assert scene.fire() == []
        session.commit()
    assert scene.fire() == ["fire"]


def test_an_ending_that_races_with_the_joining_is_counted(database, connect, module_sandbox):
    scene, adder = Scene(database), connect()
    [key] = record(database, 1)
    members.add(database.on(adder), scene.id, [(key, 0)])
    ending = threading.Thread(target=move, args=(database, key, "succeeded"))
    ending.start()
    eventually(lambda: module_sandbox.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    adder.commit()
    ending.join()
    assert scene.counts == {"succeeded": 1}


def test_an_ending_with_a_snapshot_from_before_the_joining_must_start_again(database, connect):
    earlier, scene = Scene(database), Scene(database)
    [key] = earlier.add(1)
    body = connect(psycopg.IsolationLevel.REPEATABLE_READ)
    body.execute("SELECT 1")
    members.add(database, scene.id, [(key, 0)])
    with pytest.raises(psycopg.errors.SerializationFailure):
        move(database.on(body), key, "succeeded")


def test_counts_equal_the_truth_under_concurrent_endings_adds_and_folds(database):
    scenes, keys = [Scene(database), Scene(database)], record(database, 240, "pending")
    paths = ["succeeded"], ["failed", "pending", "cancelled"], ["outcome_unknown", "failed"]
    chance = random.Random(13)
    plan = {key: ["running", *chance.choice(paths)] for key in keys}
    is_over = threading.Event()

    def end(some):
        for step in [(key, state) for key in some for state in plan[key]]:
            move(database, *step)

    def add(scene, order):
        for start in range(0, len(order), 4):
            members.add(database, scene.id, [(key, None) for key in order[start : start + 4]])

    def fold():
        while not is_over.is_set():
            for scene in scenes:
                scene.fire()

    with ThreadPoolExecutor(8) as threads:
        folders = [threads.submit(fold) for _ in range(2)]
        try:
            enders = [threads.submit(end, keys[n::3]) for n in range(3)]
            list(threads.map(add, [*scenes, scenes[0]], [keys, keys, chance.sample(keys, 240)]))
            for scene in scenes:
                joins.close(database, scene.id, None)
            wait(enders)
        finally:
            is_over.set()
    assert [each.exception() for each in enders + folders] == [None] * 5
    truth = Counter(path[-1] for path in plan.values())
    for scene in scenes:
        scene.fire()
        assert scene.calls == [("fire", truth, "payload")]


def test_an_ending_notifies_unless_a_worker_has_promised_to_look(database, connect):
    listener = connect()
    listener.autocommit = True
    first, second = Scene(database).add(2)
    listener.execute(f'LISTEN "{database.schema}"')

    def heard(key, watched_in_ms):
        listener.execute(
            f"SELECT setval('{database.schema}.joins_watched_until',"
            f" (extract(epoch FROM clock_timestamp()) * 1000 + {watched_in_ms})::bigint);"
            f"UPDATE {database.schema}.operations SET state = 'failed' WHERE key = '{key}'"
        )
        return [each.payload for each in listener.notifies(timeout=0)]

    assert (heard(first, 1000), heard(second, -1)) == ([], ["joins"])


def test_an_operation_in_no_join_never_calls_the_trigger(database, connect):
    [alone], [member] = record(database, 1), Scene(database).add(1)

    def triggers(key):
        sql = MOVE.sql(database.schema)
        plan = connect().execute(
            f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", {"key": key, "state": "succeeded"}
        )
        return {each["Trigger Name"] for each in plan.fetchone()[0][0]["Triggers"]}

    assert triggers(member) - triggers(alone) == {"count_in_joins"}
