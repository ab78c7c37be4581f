"""What a storm leaves behind: Onceproof's account, and the outside world's."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from storm.chaos.landings import Repository, read_repository


class Record(NamedTuple):
    key: str
    task_id: str
    state: str
    maybe_applied: bool
    is_waiting: bool  # for a retry, or for reconcile
    result: object


class TodoRecord(NamedTuple):
    state: str
    run_id: str | None
    has_follow_up: bool


class Start(NamedTuple):
    key: str
    delivered_at: float
    at: float  # when its body began


@dataclass
class Facts:
    # What the application sent.
    jobs: list
    flows: list
    todos: list
    landings: list
    cancelled: set
    signals: dict  # for each workflow, what `signal()` said to each data
    callers: dict  # for each task id, its job's key
    flow_callers: dict  # for each flow's key, its task id
    last_calls: dict  # for each debounced subject, its latest version
    subject_callers: dict  # for each task id, its subject and version
    pauses: list  # a task, and two times between which it was certainly paused
    # What Onceproof says.
    holds: list  # the task and the reason of each `task.held`
    records: dict
    todo_records: dict
    landing_events: list  # the type and the key of each change of state, in order
    group_counts: dict
    got: dict  # for each task id, the (state, value or error) that get() gives in the end
    unsent: list  # keys of messages that the outbox still owes
    # What happened outside.
    effects: Counter
    repository: Repository
    cut_off: Counter  # for each key, attempts that died, fell silent, or were hung up on
    answers: dict  # for each task id, every (state, value or error) that was stored
    followings: dict  # for each follower's name, what each of its attempts was given and saw
    called: dict  # for each workflow, its steps and undos, in the order of their first calls
    heard: dict  # for each workflow, all that its wait has given the body
    seat_traffic: list  # entries and exits, in order
    starts: list
    turn_of: dict  # for each effect, its place among the provider's
    served: dict  # for each debounced subject, the version that each body had, in order


def gather(sandbox, sender, outside, diary, timing):
    operations = sandbox.sql(
        "SELECT key, task_id, state, maybe_applied, due_at IS NOT NULL, result"
        " FROM {schema}.operations"
    )
    todos = sandbox.sql(
        "SELECT t.key, t.state, r.id, t.follow_up IS NOT NULL"
        " FROM {schema}.todos t LEFT JOIN {schema}.runs r ON r.todo_id = t.id"
    )
    unsent = sandbox.sql("SELECT coalesce(key, task) FROM {schema}.outbox WHERE state <> 'kept'")
    holds = sandbox.sql(
        "SELECT key, data ->> 'reason' FROM {schema}.events WHERE type = 'task.held'"
    )
    landing_events = sandbox.sql(
        "SELECT type, key FROM {schema}.events"
        " WHERE starts_with(key, 'land:') AND starts_with(type, 'todo.') ORDER BY at"
    )
    calls = dict.fromkeys((call["name"], call["effect"]) for call in outside.provider.entries())
    writes = sandbox.sql("SELECT name FROM writes")
    answers, followings = defaultdict(list), defaultdict(list)
    called, heard, served = defaultdict(dict), defaultdict(set), defaultdict(list)
    for entry in diary:
        if entry["name"] == "answered":
            answers[entry["task_id"]].append((entry["state"], entry["told"]))
        elif entry["name"] == "followed":
            followings[entry["key"]].append(entry)
        elif entry["name"] == "called":
            called[entry["key"].partition("#")[0]].setdefault(entry["key"])
        elif entry["name"] == "heard":
            heard[entry["key"]].add(entry["data"])
        elif entry["name"] == "served":
            served[entry["key"]].append(entry["version"])
    return Facts(
        jobs=sender.jobs,
        flows=sender.flows,
        todos=sender.todos,
        landings=sender.landings,
        repository=read_repository(sandbox.folder),
        cancelled=sender.cancelled,
        signals=dict(sender.signals),
        callers=sender.callers,
        flow_callers=sender.flow_callers,
        last_calls=sender.last_calls,
        subject_callers=sender.subject_callers,
        pauses=sender.pauses,
        holds=list(holds),
        records={row[0]: Record(*row[:-1], row[-1] and json.loads(row[-1])) for row in operations},
        todo_records={key: TodoRecord(*rest) for key, *rest in todos},
        landing_events=list(landing_events),
        group_counts=sender.count_groups(),
        got=sender.get_results(),
        unsent=[key for (key,) in unsent],
        effects=Counter(name for name, *_ in [*calls, *writes]),
        cut_off=cut_off(diary, timing.lease_ttl),
        answers=dict(answers),
        followings=dict(followings),
        called={key: list(steps) for key, steps in called.items()},
        heard=dict(heard),
        seat_traffic=[entry for entry in diary if entry["name"].endswith(" seat")],
        starts=list(_starts(diary)),
        turn_of={name: turn for turn, (name, _) in enumerate(calls)},
        served=dict(served),
    )


def _starts(diary):
    """Of a process's open deliveries for the key, the earliest counts."""
    under_way = defaultdict(dict)
    for entry in diary:
        its = under_way[entry["pid"]]
        if entry["name"] == "began":
            its[entry["delivery"]] = entry
        elif entry["name"] == "ended":
            its.pop(entry["delivery"], None)
        elif entry["name"] == "started":
            times = [began["clock"] for began in its.values() if entry["key"] in began["keys"]]
            yield Start(entry["key"], min(times, default=0.0), entry["clock"])


def handed_on(diary):
    """How often a request that had begun in one process began again in another."""
    requests = [e["request"] for e in diary if e["name"] == "began" and e["request"]]
    return len(requests) - len(set(requests))


def cut_off(diary, lease_ttl):
    """Measured in the workers, so it stays right when a starved machine silences one."""
    prompt = {e["delivery"] for e in diary if e["name"] == "ended" and e["seconds"] < lease_ttl}
    deliveries = (e for e in diary if e["name"] == "began" and e["delivery"] not in prompt)
    hung_up = Counter(entry["key"] for entry in diary if entry["name"] == "hung up")
    return hung_up + Counter(key for delivery in deliveries for key in delivery["keys"])
