"""Checks the terms that a todo gives in place of its pipeline's, or on top of them."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...config.pipeline_file import ProofKind, nearest
from ..base.text import storable
from ..definitions.keys import valid_key
from ..errors import InvalidCall

_MOST_PREDECESSORS = 1000
_LONGEST_NAME = 255
_NOT_A_REF = re.compile(r"^[-+]|[\s:^~?*\[\\\x00-\x1f]|\.\.")
# Also as the file systems of Windows and macOS read a name.
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*", re.IGNORECASE)


class Terms(NamedTuple):
    """As the todos table takes them."""

    terms: str | None
    hidden_tests: str | None
    predecessors: list[str] | None


def valid_terms(
    hidden_tests: object, after: object, base: object, proof: object, *, limit: int
) -> Terms:
    files = _hidden_tests(hidden_tests)
    named = {"hidden_tests": list(files), "base": _base(base), "proof": valid_proof(proof)}
    given = {name: value for name, value in named.items() if value}
    text = json.dumps(files, ensure_ascii=False)
    if (size := len(text.encode())) > limit:
        raise InvalidCall(
            f"The hidden tests have {size:,} bytes, and the limit is {limit:,} "
            "(max_argument_bytes)."
        )
    return Terms(
        json.dumps(given) if given else None, text if files else None, _keys(after) or None
    )


def valid_proof(proof: object) -> str | None:
    if proof is not None and proof not in list(ProofKind):
        raise InvalidCall(f"{proof!r:.100} is no proof; {nearest(str(proof), map(str, ProofKind))}")
    return None if proof is None else str(proof)


def _base(base: object) -> str | None:
    if base is None:
        return None
    if not isinstance(base, str) or not base or _NOT_A_REF.search(base) or storable(base) != base:
        raise InvalidCall(
            f"`base` must be a branch, a tag or a whole commit id, not {base!r:.100}."
        )
    return base


def _keys(after: object) -> list[str]:
    listed = [after] if isinstance(after, str) else after or []
    if not isinstance(listed, list | tuple | set | frozenset) or len(listed) > _MOST_PREDECESSORS:
        raise InvalidCall(f"`after` must list the keys of at most {_MOST_PREDECESSORS:,} todos.")
    keys = list(dict.fromkeys(map(valid_key, listed)))
    return keys if isinstance(listed, list | tuple) else sorted(keys)


def _hidden_tests(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise InvalidCall("`hidden_tests` must be a dict of each file's text by its path.")
    files: dict[str, str] = {}
    for name, text in (given or {}).items():
        path = path_in_tree(name)
        if not isinstance(text, str) or not text.strip() or storable(text) != text:
            raise InvalidCall(f"The hidden test {path!r} must be text, and not empty.")
        if path in files:
            raise InvalidCall(f"The hidden test {path!r} is given twice.")
        files[path] = text
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    if both := folders & files.keys():
        raise InvalidCall(f"The hidden test {min(both)!r} is also the folder of another.")
    return dict(sorted(files.items()))


def path_in_tree(name: object) -> str:
    text = name.__fspath__() if hasattr(name, "__fspath__") else name
    if not isinstance(text, str):
        raise InvalidCall(f"A hidden test's path must be text, not a {type(name).__name__}.")
    path = text.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if re.match(r"/|~/|[A-Za-z]:/", path) or ".." in parts:
        fault = "leaves the tree"
    elif any(map(_GIT_FOLDER.fullmatch, parts)):
        fault = "is inside .git"
    elif (
        not parts
        or path.endswith("/")
        or not path.isprintable()
        or any(len(part.encode()) > _LONGEST_NAME for part in parts)
    ):
        fault = "is not the name of a file"
    else:
        return "/".join(parts)
    raise InvalidCall(
        f"The hidden test {text!r:.300} {fault}. "
        "Give its path from the root of the repository, such as tests/test_totals.py."
    )
