"""Looks for secrets in work that is about to be pushed.

Output is redacted on suspicion, which costs little. Here a finding fails a run, so it takes a
known value or a shape that nothing else has, and what the base already holds is no finding.
"""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import quote

from ...base.secret_shapes import LONGEST_SECRET, SECRET_WORDS
from ..checkouts.git import Git, Object
from ..sandbox.own import passwords_in

_TOKENS = (
    rb"gh[pousr]_[A-Za-z0-9]{36,255}",
    rb"github_pat_\w{60,255}",
    rb"glpat-[\w-]{20,255}",
    rb"sk-(?:ant-[a-z]+\d\d|proj|svcacct|admin)-[\w-]{40,255}",
    rb"sk_live_[A-Za-z0-9]{24,255}",
    rb"rk_live_[A-Za-z0-9]{24,255}",
    rb"xox[bpars]-\d{8,16}-[\w-]{20,255}",
    rb"A[KS]IA[A-Z0-9]{16}\b",
    rb"npm_[A-Za-z0-9]{36}\b",
    rb"pypi-AgE[\w-]{50,999}",
    rb"hf_[A-Za-z0-9]{34}\b",
)
# One search for each is quicker than one for all, as each begins with a literal.
_TOKEN_SHAPES = tuple(map(re.compile, _TOKENS))
_MADE_UP = re.compile(rb"example|dummy|fake|placeholder|redacted|x{8}|0{12}", re.IGNORECASE)
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----(.{0,8192}?)-----END ", re.DOTALL
)
_KEY_LINE = re.compile(rb"(?<!\\)[A-Za-z0-9+/]{60,}")
_SECRET_NAME = re.compile(rf"(?:{SECRET_WORDS}|key|pass)\d?$", re.IGNORECASE)
_SETTING_NAME = re.compile(
    r"(?:NAME|EMAIL|USER|MODEL|REGION|HOST|PATH|DIR|OPTS|OPTIONS|FLAGS|VERSION)$", re.IGNORECASE
)
# A webhook's address has its secret in a long path.
_PLAIN_ADDRESS = re.compile(r"\w+://[\w.:-]+(/[a-z0-9]{0,8}){0,2}/?")
_BLOCK = 1024 * 1024


def known_values(variables: Mapping[str, str], passwords: Iterable[str]) -> dict[bytes, str]:
    """What must not be pushed, in its usual spellings, each with what to call it."""
    named = dict.fromkeys(passwords, "one of Onceproof's passwords")
    for name, value in ((name, value.strip()) for name, value in variables.items()):
        if not _is_setting(name, value):
            parts = re.findall(r"[\w+/=-]{40,}", value) if "\n" in value else []
            named |= dict.fromkeys((value, *parts, *passwords_in([value])), f"the value of {name}")
    values = {}
    for value, what in named.items():
        raw = os.fsencode(value)
        whole_groups = base64.b64encode(raw[: len(raw) // 3 * 3])
        for spelling in (raw, json.dumps(value)[1:-1].encode(), quote(raw, "").encode()):
            values[spelling] = what
        values |= {whole_groups: what} if len(whole_groups) >= 16 else {}
    return values


def _is_setting(name: str, value: str) -> bool:
    """`env` also passes values that honest work would hold, such as an author's name."""
    if value.startswith("/") and os.path.exists(value):  # noqa: PTH110 - it takes any text
        return True
    if _SECRET_NAME.search(name):
        return len(value) < 6
    return len(value) < 12 or bool(_SETTING_NAME.search(name) or _PLAIN_ADDRESS.fullmatch(value))


def find_leaks(
    git: Git,
    base: str,
    objects: list[Object],
    large_files: Mapping[Object, Path],
    values: Mapping[bytes, str],
) -> list[str]:
    """A phrase for each secret, which names its place and never its value."""
    found: dict[bytes, str] = {}
    last, tail = None, b""
    overlap = max([LONGEST_SECRET, *map(len, values)])
    for source, block in _blocks(git, objects, large_files):
        text = (tail if source == last else b"") + block
        last, tail = source, text[-overlap:]
        for secret, what in _secrets(text, values):
            found.setdefault(secret, f"{what} in {_place(source)}")
    old = _held_by(git, base, found) if found else b""
    return list(dict.fromkeys(phrase for secret, phrase in found.items() if secret not in old))


def _blocks(
    git: Git, objects: list[Object], large_files: Mapping[Object, Path]
) -> Iterator[tuple[Object, bytes]]:
    yield from git.contents(objects)
    for pointer, path in large_files.items():
        with path.open("rb") as file:
            yield from ((pointer, block) for block in iter(partial(file.read, _BLOCK), b""))


def _secrets(text: bytes, values: Mapping[bytes, str]) -> Iterator[tuple[bytes, str]]:
    yield from ((value, what) for value, what in values.items() if value in text)
    for token in (token for shape in _TOKEN_SHAPES for token in shape.finditer(text)):
        before = text[max(token.start() - 2, 0) : token.start()]
        # In the midst of a word, or of base64, it is chance.
        is_apart = not before[-1:].isalnum() or before == rb"\n"
        if is_apart and not _MADE_UP.search(token[0]):
            yield token[0], "an access token"
    for key in _KEY.finditer(text):
        yield from (
            (line, "a private key") for line in _KEY_LINE.findall(key[1].replace(rb"\n", b" "))
        )


def _place(source: Object) -> str:
    if source.kind == "blob":
        return source.path
    return "a commit's message" if source.kind == "commit" else "a file's name"


def _held_by(git: Git, base: str, secrets: Iterable[bytes]) -> bytes:
    """Those of the secrets that the base's files hold, in one text."""
    patterns = os.fsdecode(b"\n".join(each for each in secrets if b"\n" not in each))
    search = ("grep", "--text", "-h", "--only-matching", "--fixed-strings", "-f", "-", base)
    return os.fsencode(patterns and (git.answer(*search, stdin=patterns) or ""))
