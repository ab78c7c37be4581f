"""A call as it was made, in a form that can be compared after any deploy and after erasure.

Format 2 is `2:` and an entry for each parameter, with spaces between. It can never change.

    name:place:mark:digest[=default]

    place   its position in the signature; `k` for one of `**kwargs`; `?` if not known; `f` for a
            field of the model in the parameter before
    mark    a `Mark`
    digest  of the canonical value, whether that was given or is the default; empty if it has none
    default one that was left out, as `defaults.py` writes it. Erasure takes this part away
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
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
    default: str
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
    differing = [
        name
        for name, was in _counterparts(left, right).items()
        if not _are_equal(left.pop(was), right.pop(name))
    ]
    return sorted({*differing, *_given(left), *_given(right)})


def defaults_in(recorded: str) -> dict[str, tuple[str, str]]:
    """The digest and the word of each default that the call keeps."""
    entries = _parsed(recorded) if "=" in recorded else {}
    return {name: (each.digest, each.default) for name, each in entries.items() if each.default}


def revised(recorded: str, running: str, *, may_be_applied: bool) -> tuple[str, bool]:
    """Puts in the defaults that an attempt takes from its worker, and tells if any has changed.

    If an attempt with another value may have been applied, neither stands for the operation.
    """
    entries, theirs = _parsed(recorded), _parsed(running)
    counterparts, has_changed = _counterparts(entries, theirs), False

    def changed(entry: _Entry) -> _Entry:
        nonlocal has_changed
        has_changed = True
        return entry._replace(digest="", fields={}) if may_be_applied else entry

    for name, entry in theirs.items():
        was = entries.get(counterparts.get(name, ""))
        if was is None:
            if entry.mark == Mark.OMITTED:
                entries[name] = entry
        elif was.mark == entry.mark == Mark.OMITTED and was.digest != entry.digest:
            del entries[counterparts[name]]
            entries[name] = changed(entry._replace(default=""))
        elif was.fields:
            for path, field in entry.fields.items():
                if was.fields.setdefault(path, field).digest != field.digest:
                    was.fields[path] = changed(field)
    return PREFIX + " ".join(_texts(entries)), has_changed


def _counterparts(left: Mapping[str, _Entry], right: Mapping[str, _Entry]) -> dict[str, str]:
    """For each of `right` that `left` has too, its name there."""
    found = {name: name for name in left.keys() & right.keys()}
    # One that has gone and one that has come in its place are one parameter, renamed.
    gone = {e.place: name for name, e in left.items() if name not in found and e.place.isdigit()}
    for name, entry in right.items():
        if name not in found and entry.place in gone:
            found[name] = gone.pop(entry.place)
    return found


def _texts(entries: Mapping[str, _Entry]) -> Iterator[str]:
    for name, (place, mark, value, default, fields) in entries.items():
        yield f"{name}:{place}:{mark}:{value}{default and '='}{default}"
        yield from _texts(fields)


def _parsed(digests: str) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    fields: dict[str, _Entry] = {}
    for text in digests.removeprefix(PREFIX).split():
        name, place, mark, value = text.split(":")
        value, _, default = value.partition("=")
        entry = _Entry(place, mark, value, default, {})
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
