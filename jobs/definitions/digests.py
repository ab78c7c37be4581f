"""A call as it was made, in a form that can be compared after any deploy and after erasure.

Format 2 is `2:` and an entry for each parameter, with spaces between. It can never change.

    name:place:mark:digest

    place   its position in the signature; `k` for one of `**kwargs`; `?` if not known; `f` for a
            field of the model in the parameter before
    mark    a `Mark`
    digest  of the canonical value, whether that was given or is the default; empty if it has none
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

PREFIX = "2:"
EXTRA, UNPLACED, FIELD = "k", "?", "f"
_PLAIN_NAME = re.compile(r"[\w*]{1,64}", re.ASCII)


class Mark(StrEnum):
    GIVEN = "g"
    DEFAULT = "d"  # given, and equal to its default
    OMITTED = "o"
    IGNORED = "i"


class _Entry(NamedTuple):
    place: str
    mark: str
    digest: str
    fields: dict[str, "_Entry"]


def entry_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else f"#{digest(name)}"


def digest(canonical: str) -> str:
    return hashlib.blake2b(canonical.encode(errors="backslashreplace"), digest_size=10).hexdigest()


def differences(one: str, other: str) -> list[str]:
    """The parameters in which two calls differ. Each may come from another version of the task."""
    if one == other:
        return []
    left, right = _parsed(one), _parsed(other)
    pairs = {name: (left.pop(name), right.pop(name)) for name in left.keys() & right.keys()}
    # One that has gone and one that has come in its place are one parameter, renamed.
    by_place = {entry.place: name for name, entry in right.items() if entry.place.isdigit()}
    for name, entry in list(left.items()):
        if entry.place in by_place:
            renamed = by_place[entry.place]
            pairs[renamed] = left.pop(name), right.pop(renamed)
    differing = [name for name, pair in pairs.items() if not _are_equal(*pair)]
    return sorted({*differing, *_given(left), *_given(right)})


def _parsed(digests: str) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    fields: dict[str, _Entry] = {}
    for text in digests.removeprefix(PREFIX).split():
        name, place, mark, value = text.split(":")
        entry = _Entry(place, mark, value, {})
        if place == FIELD:
            fields[name] = entry
        else:
            entries[name], fields = entry, entry.fields
    return entries


def _are_equal(one: _Entry, other: _Entry) -> bool:
    if Mark.IGNORED in (one.mark, other.mark) or one.mark == other.mark == Mark.OMITTED:
        return True
    if one.digest and one.digest == other.digest:
        return True
    return bool(one.fields and other.fields) and _have_equal_fields(one.fields, other.fields)


def _have_equal_fields(one: Mapping[str, _Entry], other: Mapping[str, _Entry]) -> bool:
    common = one.keys() & other.keys()
    # A field that only one side has speaks for the fields inside it.
    unmatched = {
        path: entry
        for path, entry in {**one, **other}.items()
        if path not in common and path.rpartition(".")[0] in common
    }
    return all(_are_equal(one[path], other[path]) for path in common) and not _given(unmatched)


def _given(entries: Mapping[str, _Entry]) -> Iterable[str]:
    """Those that the other call lacks, unless they are at their default."""
    return [name for name, entry in entries.items() if entry.mark == Mark.GIVEN]
