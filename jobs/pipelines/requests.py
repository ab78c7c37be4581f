"""Checks what a new todo asks for."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from ..base.text import storable
from ..errors import InvalidCall

LONGEST_TITLE = 1000
MOST_TEST_NAMES = 10_000


def valid_title(title: object) -> str:
    if not isinstance(title, str) or not title.strip() or len(title) > LONGEST_TITLE:
        raise InvalidCall(
            f"A todo's title must be text of 1 to {LONGEST_TITLE} characters. Put more in `body`."
        )
    return storable(title)


def dump_request(
    body: object, params: object, must_pass: object, may_break: object, *, limit: int, depth: int
) -> str:
    if not isinstance(body, str | None):
        raise InvalidCall(f"`body` must be text, not a {type(body).__name__}.")
    request = {
        "body": storable(body or ""),
        "params": _plain(params, depth),
        "must_pass": valid_test_names(must_pass, "must_pass"),
        "may_break": valid_test_names(may_break, "may_break"),
    }
    text = json.dumps(request, ensure_ascii=False)
    if (size := len(text.encode())) > limit:
        raise InvalidCall(
            f"This todo has {size:,} bytes, and the limit is {limit:,} (max_argument_bytes). "
            "Pass a reference to the bulk."
        )
    return text


def _plain(params: object, deepest: int) -> Any:
    if not isinstance(params, Mapping | None):
        raise InvalidCall(f"`params` must be a dict, not a {type(params).__name__}.")
    try:
        plain = json.loads(to_json(dict(params or {})))
    except ValueError as error:
        raise InvalidCall(f"`params` cannot be written as JSON ({error}).") from None
    level = [plain]
    for _ in range(deepest):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise InvalidCall(f"`params` is more than {deepest} levels deep (max_argument_depth).")
    return plain


def valid_test_names(names: object, option: str) -> list[str]:
    listed = [names] if isinstance(names, str) else names or []
    if (
        not isinstance(listed, list | tuple | set | frozenset)
        or len(listed) > MOST_TEST_NAMES
        or not all(isinstance(name, str) and name.strip() for name in listed)
    ):
        raise InvalidCall(f"`{option}` must list at most {MOST_TEST_NAMES:,} test ids or globs.")
    return [storable(name.strip()) for name in listed]
