"""After the migration, a release's workers and senders run beside the current ones."""

import time
from contextlib import ExitStack

import pytest

from onceproof import KeyConflict
from onceproof.jobs.outbox.paces import PackSizes
from support.waiting import PATIENCE, eventually
from upgrade.calls import SPELLINGS, call, enqueue_by_sql, receipt, respelled, spelled
from upgrade.fleet import OTHER, SIDES, Fleet
from upgrade.releases import LEASE_TTL


@pytest.fixture(scope="module")
def installation(site, release):
    return Fleet(site, release)


@pytest.fixture
def fleet(installation):
    installation.ready(*SIDES)
    return installation


def succeeded(fleet, key):
    operation = fleet.once.operations.wait(key, timeout=PATIENCE)
    assert operation.state == "succeeded", operation
    return operation


def ran_on(site, name):
    return [request["code"] for request in site.ledger.entries(name)]


def provider_keys(site, name):
    return {request["provider_key"] for request in site.ledger.entries(name)}


def test_attempt_that_spans_the_migration_writes_its_receipt(site, fleet):
    assert succeeded(fleet, fleet.across_the_migration).attempt == 1
    assert ran_on(site, "across the migration") == ["release"]


def test_release_that_migrates_at_its_start_leaves_the_new_tables_alone(site, fleet):
    fleet.senders["release"].once.migrate()
    for side in SIDES:
        succeeded(fleet, fleet.once.enqueue(call("mail", f"late-{side}").set(queue=side)).key)


def test_nothing_is_packed_while_a_worker_of_the_release_lives(site, fleet):
    runtime = fleet.once._runtime
    sizes = PackSizes(runtime.database, 30, runtime.definition_of)
    name = call("index", "unpacked").task
    assert runtime.definition_of(name).batch == 10
    eventually(lambda: sizes.of(name, 10) == 1, "the release's worker to be noticed")


def test_duplicates_from_both_releases_on_one_queue_apply_each_effect_once(site, fleet):
    tasks = ("mail", "pay", "credit", "ship", "index")
    calls = [call(task, f"raced-{task}-{n}") for n in range(4) for task in tasks]
    calls += [call("sync", f"raced-sync-{n}", "racer") for n in range(4)]
    names = [each.args[0] for each in calls]
    # No worker has room for all that are held, so both must take part.
    gates = [site.ledger.hold(name) for name in names[:4]]
    asked = []
    for n, each in enumerate(calls):
        senders = [fleet.senders[side] for side in (SIDES if n % 2 else SIDES[::-1])]
        asked += [(each.args[0], sender, sender.delay(each).id) for sender in senders]
        assert len({sender.once.enqueue(each).key for sender in senders}) == 1
    eventually(lambda: {code for name in names for code in ran_on(site, name)} == set(SIDES))
    for gate in gates:
        gate.release()

    for name, sender, task_id in asked:
        assert sender.answer(task_id, PATIENCE) == receipt(name)
    counts = site.ledger.counts("raced-")
    assert set(names) <= set(counts)
    assert set(counts.values()) == {1}
    assert len(site.sql("SELECT name FROM credits WHERE name LIKE 'raced-%%'")) == 4


@pytest.mark.parametrize("first", SIDES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_both_releases_take_the_same_call_for_one_operation(site, fleet, spelling, first):
    name, second = f"{spelling}-first-from-{first}", OTHER[first]
    made = fleet.senders[first].once.enqueue(spelled(spelling, name).set(queue=first))
    succeeded(fleet, made.key)

    sender = fleet.senders[second]
    assert not sender.once.enqueue(spelled(spelling, name)).created
    for worker in SIDES:
        duplicate = sender.delay(spelled(spelling, name).set(queue=worker))
        assert sender.answer(duplicate.id, PATIENCE) == receipt(name)
    assert ran_on(site, name) == [first]


@pytest.mark.parametrize(
    ("spelling", "first"),
    [
        *((each, "current") for each in ("datetime", "decimal", "enum-default")),
        ("enum-default", "release"),
    ],
)
def test_another_spelling_finds_the_operation(site, fleet, spelling, first):
    name = f"{spelling}-respelled-after-{first}"
    made = fleet.senders[first].once.enqueue(spelled(spelling, name).set(queue=first))
    succeeded(fleet, made.key)

    sender, again = fleet.senders["current"], respelled(spelling, name).set(queue="current")
    assert sender.once.enqueue(again).key == made.key
    assert sender.answer(sender.delay(again).id, PATIENCE) == receipt(name)
    assert ran_on(site, name) == [first]


@pytest.mark.parametrize("worker", SIDES)
@pytest.mark.parametrize("sender", SIDES)
def test_provider_key_is_the_one_that_its_sender_was_shown(site, fleet, sender, worker):
    name = f"shown-to-{sender}-run-on-{worker}"
    made = fleet.senders[sender].once.enqueue(call("pay", name).set(queue=worker))
    succeeded(fleet, made.key)
    assert provider_keys(site, name) == {made.idempotency_key}


@pytest.mark.parametrize("first", SIDES)
def test_other_arguments_conflict_with_what_the_other_release_recorded(site, fleet, first):
    name, second = f"conflict-with-{first}", OTHER[first]
    succeeded(fleet, fleet.senders[first].once.enqueue(call("mail", name).set(queue=first)).key)

    sender, other = fleet.senders[second], call("mail", name, cents=1).set(queue=second)
    with pytest.raises(KeyConflict):
        sender.once.enqueue(other)
    with pytest.raises(KeyConflict):
        sender.answer(sender.delay(other).id, PATIENCE)
    assert site.ledger.count(name) == 1


@pytest.mark.parametrize("first", SIDES)
@pytest.mark.parametrize(
    "sent", ["release-enqueue", "release-delay", "current-enqueue", "current-delay", "sql"]
)
@pytest.mark.parametrize("task", ["pay", "ship"])
def test_provider_key_holds_while_attempts_alternate_between_releases(
    site, fleet, task, sent, first
):
    name, second = f"{task}-by-{sent}-first-on-{first}", OTHER[first]
    key, (side, _, way) = f"{task}:{name}", sent.partition("-")
    signature = call(task, name, [f"timeout -> {second}", f"timeout -> {first}"]).set(queue=first)
    if way == "enqueue":
        fleet.senders[side].once.enqueue(signature)
    elif way == "delay":
        fleet.senders[side].delay(signature)
    else:
        enqueue_by_sql(site, signature, key, queue=first)

    site.ledger.wait_for(name)
    assert succeeded(fleet, key).result == receipt(name)
    assert ran_on(site, name) == [first, second, first]
    assert len(provider_keys(site, name)) == 1
    shown = fleet.once.operations.get(key if task == "pay" else f"{key}#label")
    assert provider_keys(site, name) == {shown.idempotency_key}
    if task == "ship":
        assert (ran_on(site, f"{name}#pack"), ran_on(site, f"{name}#tell")) == ([first], [first])


@pytest.mark.parametrize("first", SIDES)
def test_concurrency_key_that_one_release_holds_keeps_the_other_waiting(site, fleet, first):
    customer, second = f"held-by-{first}", OTHER[first]
    holder, waiter = f"{customer}-holder", f"{customer}-waiter"
    with site.ledger.hold(holder) as gate:
        fleet.senders[first].once.enqueue(call("sync", holder, customer).set(queue=first))
        gate.wait_for_arrival()
        fleet.senders[second].delay(call("sync", waiter, customer).set(queue=second))
        seen = eventually(lambda: fleet.once.operations.get(f"sync:{waiter}"))
        assert seen.state == "pending"
    succeeded(fleet, seen.key)
    turns = [entry["turn"] for entry in site.ledger.entries(f"turns of {customer}")]
    assert turns == [f"{name} {edge}" for name in (holder, waiter) for edge in ("begins", "ends")]


@pytest.mark.parametrize("first", SIDES)
def test_todo_that_one_release_added_is_approved_by_the_other(site, fleet, first):
    key = f"added-by-{first}"
    fleet.senders[first].once.todos.add("Export", "planned-export", key=key, params={"rows": 3})
    once = fleet.senders[OTHER[first]].once
    once.reviews.approve(key, eventually(lambda: once.reviews.get(key)).version, by="reviewer")
    assert once.todos.wait(key, PATIENCE).state == "done"
    assert (site.ledger.count(f"plan of {key}"), site.ledger.count(f"work on {key}")) == (1, 1)


def test_long_attempt_is_not_given_up_by_the_other_release(site, fleet):
    """A heartbeat alone would save it, so two more workers lose Postgres and have only a lease."""
    proxy = site.proxy(site.database_url)
    queues = [*SIDES, *(f"{side}-cut-off" for side in SIDES)]
    with ExitStack() as stack:
        env = {"ONCEPROOF_DATABASE_URL": proxy.url}
        for side in SIDES:
            stack.callback(fleet.start(side, f"{side}-cut-off", concurrency=1, env=env).kill)
        gates = [stack.enter_context(site.ledger.hold(f"long-{queue}")) for queue in queues]
        keys = [fleet.once.enqueue(call("mail", f"long-{q}").set(queue=q)).key for q in queues]
        for gate in gates:
            gate.wait_for_arrival()
        proxy.refuse()
        time.sleep(3.5 * LEASE_TTL)  # a silent attempt is given up after two
        assert {key: fleet.once.operations.get(key).state for key in keys} == dict.fromkeys(
            keys, "running"
        )
        proxy.heal()
        for gate in gates:
            gate.release()
        for key in keys:
            assert not succeeded(fleet, key).maybe_applied
    assert [ran_on(site, f"long-{queue}") for queue in queues] == [[side] for side in SIDES * 2]


@pytest.mark.parametrize("victim", SIDES)
def test_killed_worker_is_recovered_by_the_other_release(site, fleet, request, victim):
    heir, control = OTHER[victim], fleet.once.app.control
    names = {task: f"{task}-killed-on-{victim}" for task in ("mail", "pay", "ship")}
    gates = [site.ledger.hold(name, first=1) for name in names.values()]
    for task, name in names.items():
        fleet.senders[victim].once.enqueue(call(task, name).set(queue=victim))
    for gate in gates:
        gate.wait_for_arrival()
    dying, surviving = fleet.ready(victim, heir)
    dying.kill()
    # A retry keeps its queue.
    to_heir = {"destination": [surviving.hostname], "reply": True, "timeout": PATIENCE}
    assert control.add_consumer(victim, **to_heir)
    request.addfinalizer(lambda: control.cancel_consumer(victim, **to_heir))

    unknown = fleet.once.operations.wait(f"mail:{names['mail']}", timeout=PATIENCE)
    assert (unknown.state, ran_on(site, names["mail"])) == ("outcome_unknown", [victim])
    for task in ("pay", "ship"):
        succeeded(fleet, f"{task}:{names[task]}")
        assert ran_on(site, names[task]) == [victim, heir]
        assert len(provider_keys(site, names[task])) == 1
    steps = [ran_on(site, f"{names['ship']}#{step}") for step in ("pack", "tell")]
    assert steps == [[victim], [heir]]


def waiting_order(site, fleet, name, begun_on="current"):
    script = ["closed -> current"] if begun_on == "release" else []
    key = fleet.senders[begun_on].once.enqueue(call("order", name, script).set(queue=begun_on)).key
    query = "SELECT 1 FROM {schema}.operations WHERE key = %s AND waits_for <> ''"
    eventually(lambda: site.sql(query, [key]), f"{key} to wait")
    return key


def story(site, name):
    entries = (entry for entry in site.ledger.entries() if entry["name"].startswith(f"{name}#"))
    return [(entry["name"].removeprefix(f"{name}#"), entry["code"]) for entry in entries]


def wake(fleet, key, wish):
    operations = fleet.once.operations
    assert operations.signal(key, "paid") if wish == "signal" else operations.cancel(key)


ENDINGS = {
    "signal": ("succeeded", [("tell", "current")]),
    "cancel": ("aborted", [("label#undo", "current"), ("pack#undo", "current")]),
}


@pytest.mark.parametrize("wish", ENDINGS)
def test_steps_that_the_release_began_go_on_renamed_and_with_undos(site, fleet, wish):
    name, (state, rest) = f"inherited-{wish}", ENDINGS[wish]
    key = waiting_order(site, fleet, name, begun_on="release")
    wake(fleet, key, wish)
    assert fleet.once.operations.wait(key, PATIENCE).state == state
    assert story(site, name) == [("pack", "release"), ("label", "current"), *rest]


def test_release_does_not_go_on_with_a_workflow_that_waits_or_is_undone(site, fleet, request):
    keys = {wish: waiting_order(site, fleet, f"withheld-{wish}") for wish in ENDINGS}
    old, new = fleet.ready(*SIDES)
    for wish, key in keys.items():
        site.sql(
            "UPDATE {schema}.outbox SET queue = 'release', envelope = envelope::jsonb - 'route'"
            " WHERE key = %s",
            [key],
        )
        wake(fleet, key, wish)
        task_id = fleet.once.operations.get(key).task_id
        old.wait_for_log(f"[{task_id}] reject requeue=True: CheckViolation")

    control = fleet.once.app.control
    to_new = {"destination": [new.hostname], "reply": True, "timeout": PATIENCE}
    assert control.add_consumer("release", **to_new)
    request.addfinalizer(lambda: control.cancel_consumer("release", **to_new))
    for wish, (state, rest) in ENDINGS.items():
        assert fleet.once.operations.wait(keys[wish], PATIENCE).state == state
        assert story(site, f"withheld-{wish}") == [("pack", "current"), ("label", "current"), *rest]


def test_release_works_on_beside_an_aborted_workflow(site, fleet):
    key = waiting_order(site, fleet, "aborted")
    wake(fleet, key, "cancel")
    assert fleet.once.operations.wait(key, PATIENCE).state == "aborted"
    after = call("ship", "beside-an-aborted-one", ["closed -> release"]).set(queue="release")
    succeeded(fleet, fleet.senders["release"].once.enqueue(after).key)
    assert ran_on(site, "beside-an-aborted-one") == ["release"]


def test_release_cannot_cancel_a_waiting_workflow_without_its_undos(site, fleet):
    key = waiting_order(site, fleet, "cancelled-by-the-release")
    with pytest.raises(Exception, match="cannot go from pending to cancelled"):
        fleet.senders["release"].once.operations.cancel(key)
    wake(fleet, key, "signal")
    succeeded(fleet, key)


def test_members_that_the_release_ends_count_in_their_group(site, fleet):
    scripts = {"mail": [], "credit": [], "pay": ["refused"]}
    calls = [call(task, f"member-{task}", scripts[task]).set(queue="release") for task in scripts]
    then = call("mail", "after the group").set(immutable=True)
    fleet.once.enqueue_many(calls, group="mixed", then=then)

    succeeded(fleet, eventually(lambda: fleet.once.groups.get("mixed").then_key))

    counts = fleet.once.groups.get("mixed").counts
    assert {state: n for state, n in counts.items() if n} == {"succeeded": 2, "failed": 1}
    assert ran_on(site, "member-mail") == ran_on(site, "member-credit") == ["release"]
    assert site.ledger.count("after the group") == 1


@pytest.mark.parametrize("sender", SIDES)
@pytest.mark.parametrize("last", SIDES)
@pytest.mark.parametrize("first", SIDES)
def test_chord_ends_whichever_release_sends_and_runs_its_members(site, fleet, sender, first, last):
    name = f"chord-{sender}-{first}-{last}"
    fleet.senders[sender].gather(name, first, last)
    [body] = site.ledger.wait_for(name)
    assert body["members"] == [f"{name}-0", f"{name}-2"]
