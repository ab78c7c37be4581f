import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceproof.jobs.base.redaction import MASK, RedactingStream, Redactor, redact, redact_prose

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


@pytest.mark.parametrize("clean", [redact, redact_prose])
@pytest.mark.parametrize(
    "template",
    [
        "{'password': '@', 'user': 'bob'}",
        '{"user": "bob", "apiKey":"@"}',
        r'"{\"client_secret\": \"@\"}"',
        "Login(user='bob', password=b'@')",
        "+DB_PASSWORD=@",
        "+  api_key: @",
        'conf["secret_key"] = "@"',
        "{'Authorization': 'Basic @'}",
        "curl -H 'Authorization: Bearer @' /v1",
        "Use Bearer @ for now",
        "/v1?token=@&page=2",
    ],
)
def test_a_named_secret_goes_and_all_around_it_stays(clean, template):
    shown = clean(template.replace("@", "hunter22x"))
    assert shown == template.replace("@", MASK) == clean(shown)


@pytest.mark.parametrize(
    "template", ["refused (password=@, user=bob)", "{'token': '@", "?token=@", "api_key=@"]
)
def test_in_an_error_even_a_plain_word_is_a_secret(template):
    assert redact(template.replace("@", "swordfish")) == template.replace("@", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "Use Bearer authentication, and call connect(password=settings.pw)",
        "+    connect(user=user, password=pw2, api_key=load('API_KEY'))",
        "+    self.password = password\n+    token = lexer.next_token(2)",
        "+def login(password: str, token: bytes | None = None):",
        '+    password = getpass("Password: ") or os.environ["PASSWORD"]',
        '+    if password == "": print("password=" + shown + "!")',
        '+    headers = {"Authorization": f"Bearer {token}"}',
        '+    url = f"postgres://app:{password}@db/shop"',
        "+DB_PASSWORD=${DB_PASSWORD}\n+  api_key: ${{ secrets.KEY }}",
        '+LABELS = {"password": "Enter your password", "token": "NUMBER"}',
        "The secret: keep it simple. Send Authorization: Bearer YOUR_TOKEN.",
        "A key begins with -----BEGIN PRIVATE KEY----- and must be refused.\nThen pay 5.",
        '+if line == "-----BEGIN PRIVATE KEY-----":\n+    drop(table)\n',
    ],
)
def test_prose_and_code_lose_nothing_but_real_secrets(text):
    assert redact_prose(text) == text


@pytest.mark.parametrize(
    "spell",
    [
        repr,
        json.dumps,
        *(lambda key, gap=gap: key.replace("\n", gap) for gap in ("\n+", "\n-", " ")),
    ],
)
def test_a_private_key_goes_however_it_is_spelled(spell):
    key = KEY.replace("MIIEow", "b3Bl" * 16 + "\n" + "c+9/" * 16)
    shown = redact_prose(f"{spell(key)} and the rest")
    assert not any(part in shown for part in ("b3Bl", "c+9/", "IBAAKC"))
    assert shown.endswith(" and the rest")
