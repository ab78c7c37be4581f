"""`once.todos` and `once.pipeline` with no worker running."""

from functools import reduce

import pytest
from celery import Celery

from onceproof import InvalidCall, InvalidKey, NotFound, Onceproof, SetupError


@pytest.fixture(scope="module")
def once(module_sandbox):
    return module_sandbox.load("apps.exports").once


@pytest.mark.parametrize(
    ("request_", "error", "words"),
    [
        ({"title": " "}, InvalidCall, "title"),
        ({"key": "a\nb"}, InvalidKey, "control character"),
        ({"key": ""}, InvalidKey, "1 to 255"),
        ({"pipeline": "exprot"}, NotFound, "did you mean 'export'"),
        ({"pipeline": None}, InvalidCall, "pipeline's name"),
        ({"params": [1]}, InvalidCall, "must be a dict"),
        ({"params": {"a": object()}}, InvalidCall, "JSON"),
        ({"params": reduce(lambda inner, _: {"a": inner}, range(150), {})}, InvalidCall, "deep"),
        ({"body": "x" * 2**20}, InvalidCall, "max_argument_bytes"),
        ({"must_pass": [""]}, InvalidCall, "must_pass"),
    ],
)
def test_a_bad_todo_is_refused_and_nothing_is_recorded(once, request_, error, words):
    before = once.todos.list()
    with pytest.raises(error, match=words):
        once.todos.add(**{"title": "Export", "pipeline": "export", **request_})
    assert once.todos.list() == before


def test_any_text_comes_back_as_it_was_given(once):
    params = {"név": ["'; DROP TABLE todos; --", "\0", 1.5, None]}
    key = once.todos.add("Ünïcode ✓ %s {schema}", "export", params=params, must_pass="a::b").key
    todo = once.todos.get(key)
    assert (todo.title, todo.params, todo.must_pass) == ("Ünïcode ✓ %s {schema}", params, ["a::b"])


def test_todos_are_listed_newest_first_in_pages(once):
    for key in "abc":
        once.todos.add("Export", pipeline="pair", key=key)
    once.todos.cancel("b")

    def keys(**filters):
        return "".join(todo.key for todo in once.todos.list(pipeline="pair", **filters))

    assert (keys(limit=2), keys(after="b"), keys(state="running")) == ("cb", "a", "ca")
    with pytest.raises(InvalidCall, match="not a state"):
        keys(state="finished")


def test_a_key_that_no_todo_has(once):
    assert once.todos.get("none") is None
    for call in (once.todos.start, once.todos.cancel):
        with pytest.raises(NotFound):
            call("none")


async def later(assignment): ...


@pytest.mark.parametrize(
    "option",
    [
        {"workers": []},
        {"workers": [later]},
        {"workers": [lambda: None]},
        {"verifier": None},
        {"verifier": lambda assignment: []},
        {"rules": [True]},
        {"effect": "once"},
        {"max_runs": 0},
        {"timeout": 0},
        {"review_timeout": 5},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_pipeline_is_refused_where_it_is_defined(option):
    sound = {"workers": [lambda assignment: None], "verifier": lambda assignment, work: []}
    once = Onceproof(Celery(set_as_current=False))
    with pytest.raises(SetupError, match=f"{next(iter(option))} must be"):
        once.pipeline("export", **{**sound, **option})
    once.pipeline("export", **sound)
    with pytest.raises(SetupError, match="defined twice"):
        once.pipeline("export", **sound)


def test_a_wrong_pipeline_file_is_refused_at_once(tmp_path):
    (tmp_path / "onceproof.toml").write_text("[pipelines.fix]\nwroker = []")
    with pytest.raises(SetupError, match="did you mean 'worker'"):
        Onceproof(Celery(set_as_current=False), pipeline_file=tmp_path / "onceproof.toml")
