"""Reads a backlog, as JSON Lines or as CSV from any spreadsheet, into requests."""

import csv
import hashlib
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from ...config.pipeline_file import nearest
from ..errors import InvalidCall
from .intake import Request

_COLUMNS = [field.name for field in fields(Request)]
_DELIMITERS = ",;\t|"
# Between objects: space, commas and comments.
_GAP = re.compile(r"(?:[\s,]+|(?:#|//).*)+")
_LISTS = ("must_pass", "may_break", "after")
# Only a whole id of pytest's, or a path: other runners' titles have commas of their own.
_TEST_ID = re.compile(r"[\w./*?-]+(::[\w*?]+)+(\[[^\]]*\])?|[\w.*?-]+/[\w./*?-]*")


class Row(NamedTuple):
    line: int
    request: Request


class WrongRow(InvalidCall):
    def __init__(self, line: int, fault: object) -> None:
        super().__init__(f"Line {line}: {fault}")


def read_backlog(
    text: str, default_pipeline: Callable[[], str], read_file: Callable[[str], str]
) -> list[Row]:
    """`read_file` gives the text of a hidden test that a row names only by its path."""
    rows = []
    is_json = re.match(r"\{|\[\s*[{\]]", text[_past_gap(text, 0) :])
    for line, values in _json_rows(text) if is_json else _csv_rows(text):
        try:
            rows.append(Row(line, _request(values, default_pipeline, read_file)))
        except InvalidCall as error:
            raise WrongRow(line, error) from None
    if not rows:
        raise InvalidCall("The file has no todo.")
    return rows


def _request(
    values: dict[str, Any], default_pipeline: Callable[[], str], read_file: Callable[[str], str]
) -> Request:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    if "title" not in given:
        raise InvalidCall("It has no title.")
    if "pipeline" not in given:
        given["pipeline"] = default_pipeline()
    # Tickets have numbers, and an export writes them bare.
    given["key"] = _as_key(given.get("key"))
    after = given.get("after", [])
    given["after"] = list(map(_as_key, after if isinstance(after, list) else [after]))
    if given["key"] is None:
        title = " ".join(unicodedata.normalize("NFKC", str(given["title"])).split())
        same = json.dumps([given["pipeline"], title])
        given["key"] = f"todo:{hashlib.sha256(same.encode()).hexdigest()[:16]}"
    paths = given.get("hidden_tests")
    if isinstance(paths, list) and all(isinstance(path, str) for path in paths):
        given["hidden_tests"] = {path: read_file(path) for path in paths}
    return Request(**given)


def _as_key(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _json_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects one after another, however an editor has laid them out, or one array of them."""
    decoder = json.JSONDecoder(object_pairs_hook=_once_each)
    at, end, line, counted = _past_gap(text, 0), len(text.rstrip()), 1, 0
    if text[at] == "[" and text[end - 1] == "]":
        at, end = at + 1, end - 1
    while (at := _past_gap(text, at)) < end:
        line, counted = line + text.count("\n", counted, at), at
        try:
            values, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise WrongRow(line, f"It is not JSON ({error}).") from None
        if not isinstance(values, dict) or not all(map(_plain, values)):
            raise WrongRow(line, 'It must be an object, such as {"title": "Fix the rounding"}.')
        yield line, dict(zip(_columns(line, list(values)), values.values(), strict=True))


def _past_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("an object has the same name twice")
    return values


def _csv_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(text).readlines()
    top, delimiter = _header(lines)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines[top:], delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    while True:
        line = top + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise WrongRow(line, f"Its quotes do not pair up ({error}).") from None
        if not header:
            header = _columns(line, cells)
        elif any(cells) and list(map(_plain, cells)) != header:
            yield line, _values(line, header, cells)


def _header(lines: list[str]) -> tuple[int, str]:
    """Which line names the columns, and what parts them. A sheet may have a title above it."""
    for number, line in enumerate(lines):
        readings = {mark: list(map(_plain, line.split(mark))) for mark in _DELIMITERS}
        if marks := [mark for mark, names in readings.items() if "title" in names]:
            return number, marks[0]
    raise WrongRow(
        1, f"No line names the columns. They are {', '.join(_COLUMNS)}; title is needed."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _columns(line: int, names: list[str]) -> list[str]:
    plain = list(map(_plain, names))
    for name, given in zip(plain, names, strict=True):
        if name and name not in _COLUMNS:
            raise WrongRow(
                line,
                f"{given!r:.100} is not a field. Remove or rename it: {nearest(name, _COLUMNS)}",
            )
        if name and plain.count(name) > 1:
            raise WrongRow(line, f"It has {name} twice.")
    return plain


def _values(line: int, header: list[str], cells: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for place, cell in enumerate(cells):
        name = header[place] if place < len(header) else ""
        if cell and not name:
            raise WrongRow(
                line,
                f"Column {place + 1} has no name, and holds {cell!r:.60}. Name or remove it, "
                "or put quotes around a text that has the separator in it.",
            )
        if cell:
            values[name] = _cell(line, name, cell)
    return values


def _cell(line: int, name: str, cell: str) -> Any:
    is_list = name in (*_LISTS, "hidden_tests")
    if name == "params" or (is_list and re.match(r'\{|\[\s*["\]]', cell)):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise WrongRow(line, f"{name} is not JSON: {getattr(error, 'msg', error)}.") from None
    if not is_list:
        return cell
    items: list[str] = []
    for each in cell.split("\n"):
        parts = [part.strip() for part in re.split(r"[,;](?![^\[]*\])", each) if part.strip()]
        is_one_title = name in ("must_pass", "may_break") and not all(
            map(_TEST_ID.fullmatch, parts)
        )
        items += [each.strip()] if is_one_title else parts
    return items
