import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceproof.jobs.base.redaction import MASK, RedactingStream, Redactor, redact

# Assembled here so that no secret scanner takes this file for a leak.
GITHUB = "ghp" + "_" + "a1B2" * 9
KEY = "-----BEGIN RSA PRIVATE" + " KEY-----\nMIIEow\nIBAAKC\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://app:s3cret@db/shop", f"postgresql://app:{MASK}@db/shop"),
        ("redis://:s3cret@cache:6379/0", f"redis://:{MASK}@cache:6379/0"),
        ("amqp://app:p@ss@mq//", f"amqp://app:{MASK}@mq//"),
        ("postgres://app:a/b@db/shop", f"postgres://app:{MASK}@db/shop"),
        ("postgres://me@corp:pw@db/shop", f"postgres://me@corp:{MASK}@db/shop"),
        ("host=db password=s3cret user=app", f"host=db password={MASK} user=app"),
        ("https://api.test/v1?api_key=abc&page=2", f"https://api.test/v1?api_key={MASK}&page=2"),
        ("Authorization: Bearer abcdef123456", f"Authorization: Bearer {MASK}"),
        (f"token {GITHUB}.", f"token {MASK}."),
        ("AKIA" + "ABCDEFGHIJKLMNOP", MASK),
        ("sk" + "-ant-api03-" + "x" * 30, MASK),
        ("eyJhbGciOiJIUzI1." + "eyJzdWIiOiIxMjM0." + "c2lnbmF0dXJl", MASK),
    ],
)
def test_common_secrets_are_removed_and_their_context_stays(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://localhost:8080/pkg@2.0",
        "git@example.test:shop.git",
        "task-runner-with-a-very-long-name-indeed",
        "the password is wrong",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text, ["1", "", "test"]) == text


def test_a_private_key_loses_its_body():
    assert "MIIEow" not in redact(f"before\n{KEY}\nafter")
    assert redact(f"before\n{KEY}\nafter").endswith("KEY-----\nafter")


def test_a_given_value_is_removed_however_it_is_escaped():
    secret = 'p4ss "word"/x'
    text = f"{secret} {json.dumps(secret)} p4ss%20%22word%22%2Fx"
    assert redact(text, [secret]) == f'{MASK} "{MASK}" {MASK}'


def test_a_value_of_several_lines_is_removed_from_a_diff():
    assert redact("+first-half\n+second-half\n", ["first-half\nsecond-half"]) == f"+{MASK}\n" * 2


def test_overlapping_secrets_leave_no_remainder():
    assert redact("abcdefgh", ["abcde", "defgh"]) == MASK


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_a_stream_gives_the_same_text_wherever_it_is_cut(sizes):
    text = f"a hunter22 b\nredis://:pw@h\n{KEY}\n{GITHUB} end"
    redactor = Redactor(["hunter22"])
    stream, out, rest = RedactingStream(redactor), "", text
    while rest:
        for size in sizes:
            out, rest = out + stream.feed(rest[:size]), rest[size:]
    assert out + stream.close() == redactor(text)


def test_a_stream_without_line_ends_keeps_flowing_and_leaks_nothing():
    text = ("x" * 37 + " redis://:s3cret@h hunter22 ") * 5000
    stream = RedactingStream(Redactor(["hunter22"]))
    out = "".join(stream.feed(text[at : at + 9973]) for at in range(0, len(text), 9973))
    assert len(out) > len(text) / 2
    assert out + stream.close() == redact(text, ["hunter22"])
