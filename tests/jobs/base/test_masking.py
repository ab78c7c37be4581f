import inspect
import pickle
import traceback
from dataclasses import dataclass

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceproof.jobs.base.masking import (
    SecretPositions,
    is_secret_name,
    layout_of,
    masked,
    masked_args,
    masked_repr,
)
from onceproof.jobs.base.redacted_errors import redacted_error
from onceproof.jobs.base.redaction import MASK

SECRET = "hunter22"
URL = f"https://bob:{SECRET}@pay.test"
VALUES = st.recursive(
    st.none() | st.integers() | st.text("ab'\"\\,:=()[]{} \n"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "password"]), inner),
    max_leaves=8,
)


@dataclass
class Account:
    user: str
    token: str


def test_names_are_judged_by_their_words():
    secret = "password new_password2 apiKey X-Api-Key AWS_SECRET_ACCESS_KEY refreshToken cvv"
    ordinary = "max_tokens token_count secretary secret_id key idempotency_key passenger"
    assert all(map(is_secret_name, secret.split()))
    assert not any(map(is_secret_name, ordinary.split()))


def test_a_secret_is_masked_at_any_depth_and_whatever_its_type():
    value = [{"db": ({"password": 1234, "token": None},)}, Account("bob", SECRET), URL.encode()]
    assert repr(masked(value)) == (
        f"[{{'db': ({{'password': '{MASK}', 'token': None}},)}}, "
        f"Account(user='bob', token='{MASK}'), b'https://bob:{MASK}@pay.test']"
    )


def test_secrets_that_are_keys_hide_no_entry():
    assert list(masked({URL: 1, URL.replace(SECRET, "other"): 2}).values()) == [1, 2]


def test_positions_follow_the_parameters_names():
    layout = layout_of(inspect.signature(lambda n, password, note, *api_keys, token: None))
    assert masked_args("abcde", SecretPositions([layout])) == ["a", MASK, "c", MASK, MASK]


@given(st.lists(VALUES, min_size=2, max_size=4), st.sets(st.integers(0, 3)))
def test_a_repr_is_masked_exactly_as_its_value_is(args, positions):
    shown = masked_repr(repr(tuple(args)), positions)
    assert shown == repr(tuple(masked_args(args, positions))) == masked_repr(shown, positions)


def test_a_repr_that_was_cut_inside_a_secret_shows_none_of_it():
    assert masked_repr("(1, 'hunt...", {1}) == f"(1, '{MASK}'"


class Refused(Exception):
    def __init__(self, user, word):
        super().__init__(user, word)
        self.word = word

    def __str__(self):
        return f"https://{self.args[0]}:{self.word}@pay.test"


class Opaque(Exception):
    def __str__(self):
        return URL


def chained(error, cause):
    error.__cause__ = cause
    return error


def noted():
    error = KeyError("k")
    error.add_note(URL)
    return error


def circular():
    error = ValueError(URL)
    return chained(error, chained(KeyError("k"), error))


def spelled_in_source():
    try:
        int("redis://:hunter22@cache"[:1])
    except ValueError as error:
        return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: TimeoutError(URL),
        lambda: ValueError({"password": SECRET}),
        lambda: OSError(2, "missing", URL),
        lambda: Refused("bob", SECRET),
        lambda: ConnectionError(ValueError(URL)),
        lambda: chained(KeyError("k"), chained(ValueError(), OSError(URL))),
        lambda: ExceptionGroup("some", [KeyError("k"), ValueError(URL)]),
        Opaque,
        noted,
        circular,
        spelled_in_source,
    ],
)
def test_an_error_keeps_its_type_and_loses_its_secrets(make):
    error = make()
    copy = redacted_error(error)
    assert SECRET not in f"{traceback.format_exception(copy)} {copy!r} {copy.args}"
    assert SECRET.encode() not in pickle.dumps(copy)
    assert type(pickle.loads(pickle.dumps(copy))) is type(error)  # noqa: S301 - our own bytes
    assert SECRET in "".join(traceback.format_exception(error))


def test_an_error_that_cannot_be_copied_keeps_its_name_and_its_message():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python(URL)
    copy = redacted_error(raised.value)
    assert (type(copy).__name__, isinstance(copy, ValueError)) == ("ValidationError", True)
    assert f"bob:{MASK}@pay.test" in str(copy)


def test_an_error_without_secrets_is_not_copied():
    error = chained(OSError(2, "missing", "a.txt"), KeyError("k"))
    assert redacted_error(error) is error


def test_an_error_whose_parts_cannot_be_read_still_loses_its_secrets():
    class Closed(dict):
        def items(self):
            raise RuntimeError("closed")

    copy = redacted_error(KeyError(URL, Closed()))
    assert (type(copy).__name__, SECRET in repr(copy)) == ("KeyError", False)
