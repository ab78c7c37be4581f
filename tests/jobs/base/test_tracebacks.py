"""A stored traceback is bounded and free of secrets, and still has the line that failed."""

import json

import pytest

from onceproof.jobs.base.redaction import secrets_of_call
from onceproof.jobs.base.tracebacks import LONGEST_TRACEBACK, format_traceback


def caught(function, *args):
    with pytest.raises(BaseException) as raised:  # noqa: PT011 - each test has its own
        function(*args)
    return raised.value


def fail(message, depth=0):
    if depth:
        fail(message, depth - 1)
    raise ValueError(message)


def wrap(times, message):
    if not times:
        fail(f"the root {message}", 200)
    try:
        wrap(times - 1, message)
    except Exception as error:
        raise RuntimeError(f"wrapper {times} {message}") from error


def test_it_reads_as_python_prints_it():
    text = format_traceback(caught(fail, "two\nlines"))
    assert text.startswith("Traceback (most recent call last):\n  File ")
    assert text.endswith("in fail\n    raise ValueError(message)\nValueError: two\nlines")


@pytest.mark.parametrize("wrappers", [0, 2, 120])
def test_long_messages_deep_stacks_and_long_chains_keep_both_failing_lines(wrappers):
    text = format_traceback(caught(wrap, wrappers, "x " * 20_000))
    assert len(text) <= LONGEST_TRACEBACK
    assert "    raise ValueError(message)\nValueError: the root x" in text
    assert (f"from error\nRuntimeError: wrapper {wrappers} x" in text) == bool(wrappers)


def test_the_applications_last_line_survives_a_deep_library():
    def encode(depth):
        if depth:
            encode(depth - 1)
        nested = [object()]
        for _ in range(100):
            nested = [nested]
        list(json.JSONEncoder().iterencode(nested))

    assert "iterencode(nested))" in format_traceback(caught(encode, 100))


def test_a_group_shows_where_its_members_failed():
    def gather():
        raise ExceptionGroup("steps", [caught(fail, "one"), caught(json.loads, "{")])

    text = format_traceback(caught(gather))
    assert "raise ValueError(message)\nValueError: one" in text
    assert "JSONDecodeError" in text


def test_secrets_are_gone_from_messages_notes_causes_and_source():
    def connect():
        try:
            fail("postgres://ann:opensesame@db/shop")
        except ValueError as error:
            error.add_note("tried swordfish-77")
            raise KeyError("swordfish-77") from error

    reset = secrets_of_call.set(lambda: ["swordfish-77"])
    try:
        text = format_traceback(caught(connect))
    finally:
        secrets_of_call.reset(reset)
    assert "opensesame" not in text
    assert "swordfish-77" not in text
    assert 'raise KeyError("[redacted]") from error' in text


def test_an_error_that_resists_reading_or_storing_still_gives_text():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    circle = ValueError("nul\0 \ud800")
    circle.__cause__ = circle
    assert "Mute" in format_traceback(Mute())
    assert format_traceback(circle) == "ValueError: nul\ufffd \ufffd"
