import asyncio
import dataclasses
import io
import itertools
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import pydantic
import pytest

from onceproof import Applied, SetupError
from onceproof.jobs.base import finishing
from onceproof.jobs.base.finishing import finished
from onceproof.jobs.execution.context import CurrentOperation, serve


async def later(send, n):
    return send(n)


async def stream(send):
    yield later(send, 1)
    yield send(2)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        (lambda send: map(send, (1, 2)), [1, 2]),
        (lambda send: filter(send, (1, 2)), [1, 2]),
        (lambda send: zip(map(send, (1, 2)), "ab", strict=True), [(1, "a"), (2, "b")]),
        (lambda send: [later(send, 1), (later(send, 2),)], [1, (2,)]),
        (lambda send: (later(send, n) for n in (1, 2)), [1, 2]),
        (lambda send: {"x": [(send(n) for n in (1, 2))]}, {"x": [[1, 2]]}),
        (lambda send: [later(send, 1)] * 2 + [later(send, 2)], [1, 1, 2]),
        (stream, [1, 2]),
    ],
)
def test_lazy_work_is_run_once_wherever_it_lies(body, result):
    sent = []
    assert finished(body(lambda n: sent.append(n) or n)) == result
    assert sorted(sent) == [1, 2]


@dataclasses.dataclass
class Report:
    sent: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    sent: Any


class Model(pydantic.BaseModel, frozen=True):
    sent: Any


class Typed(pydantic.BaseModel):
    sent: Iterable[int]


class Loose(pydantic.BaseModel, extra="allow"):
    pass


@pytest.mark.parametrize("kind", [Report, Sealed, Model, Typed, Loose, SimpleNamespace])
def test_lazy_work_in_an_object_is_run(kind):
    sent = []
    record = finished([kind(sent=(sent.append(n) or n for n in (1, 2)))])[0]
    assert (type(record), record.sent, sent) == (kind, [1, 2], [1, 2])


def test_a_coroutine_deep_in_records_is_awaited():
    report = Report({"a": Sealed([Model(sent=later(str, 1))])})
    assert finished(report) == Report({"a": Sealed([Model(sent="1")])})


def test_a_future_of_the_callers_idle_loop_is_awaited():
    with closing(asyncio.new_event_loop()) as loop:
        assert finished(asyncio.gather(loop.create_task(later(str, 1)))) == ["1"]


def test_what_holds_no_work_is_left_alone():
    circle, deep = [], []
    circle.append(circle)
    for _ in range(5000):
        deep = [deep]
    with closing(sqlite3.connect(":memory:")) as database:
        for value in (circle, deep, io.StringIO("a"), itertools.count(), database.cursor()):
            assert finished(value) is value


def test_an_endless_iterator_is_an_error(monkeypatch):
    monkeypatch.setattr(finishing, "MOST_ITEMS", 100)
    with pytest.raises(SetupError, match="had not ended"):
        finished({"x": map(str, itertools.count())})


def test_the_result_that_reconcile_finds_is_finished():
    operation = CurrentOperation("key", 1, 0, bool, None)
    assert serve(operation, lambda _: Applied(map(str, [1]))) == Applied(["1"])
