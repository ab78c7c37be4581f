"""All that the commands print goes through here, where users' text is made harmless."""

import json
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Protocol

import click
from rich.cells import cell_len, set_cell_size

from ....jobs.base.escaping import line, paragraphs
from ....jobs.base.phrases import in_utc, span

_COLOURS = {
    "green": ("succeeded", "done", "passed", "approved", "ok", "received", "slept"),
    "red": ("failed", "checks_failed", "problem", "undo_failed", "restore", "breaker"),
    "yellow": ("outcome_unknown", "unknown", "awaiting_review", "open", "note", "undo_unknown"),
    "blue": ("paused", "throttled"),
    "cyan": ("running", "waiting", "sleeping", "retrying", "undoing"),
    "magenta": ("aborted", "undone"),
}
_COLOUR_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
_GAP = "  "
_NARROWEST_LAST = 30
_WIDEST_LAST = 160
_DEEPEST_ITERATOR = 2


class Styled(str):
    """Text that is harmless already, and may hold our own colours."""

    __slots__ = ()


def styled(text: str, **style: Any) -> Styled:
    return Styled(click.style(line(text), **style))


def state(word: str) -> Styled:
    return styled(str(word), fg=_COLOUR_OF.get(word))


def say(*parts: object, err: bool = False) -> None:
    click.echo("".join(map(_harmless, parts)), err=err)


def hint(text: str) -> None:
    """On standard error, so that a pipe gets only the data."""
    say(text, err=True)


def heading(text: str, *, err: bool = False) -> None:
    say(err=err)
    say(styled(text, bold=True), err=err)


def block(text: str, indent: str = _GAP) -> None:
    for each in paragraphs(text).rstrip().split("\n"):
        click.echo(f"{indent}{each}".rstrip())


def table(
    rows: Iterable[Sequence[object]],
    header: Sequence[str] = (),
    *,
    indent: str = "",
    whole: bool = False,
    err: bool = False,
) -> None:
    """Only the last column is ever cut, unless it must stay `whole`. So keys can be copied."""
    cells = [[_harmless(cell) for cell in row] for row in rows]
    if header:
        cells.insert(0, [styled(name.upper(), bold=True) for name in header])
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)][:-1]
    room = _WIDEST_LAST
    if sys.stdout.isatty():
        used = len(indent) + sum(widths) + len(_GAP) * len(widths)
        room = max(_NARROWEST_LAST, shutil.get_terminal_size().columns - used)
    for *first, last in cells:
        padded = [cell + " " * (widths[at] - _width(cell)) for at, cell in enumerate(first)]
        fits = whole or isinstance(last, Styled) or cell_len(last) <= room
        end = last if fits else f"{set_cell_size(last, room - 3)}..."
        click.echo((indent + _GAP.join([*padded, end])).rstrip(), err=err)


def fields(pairs: Iterable[tuple[str, object]]) -> None:
    """Leaves out those whose value is None."""
    rows = [(styled(name, dim=True), value) for name, value in pairs if value is not None]
    table(rows, indent=_GAP, whole=True)


def commands(choices: Sequence[tuple[str, str]], title: str = "Next") -> None:
    """Each command stands alone on its line, under what it is for."""
    if choices:
        heading(title)
    for purpose, command in choices:
        say(_GAP, styled(f"# {purpose}", dim=True))
        say(_GAP, command)


def as_json(value: object, *, one_line: bool = False) -> None:
    """An iterator, also one within dicts, is printed as a list, without being held whole."""
    for piece in [json.dumps(value, allow_nan=False)] if one_line else _json_pieces(value, "\n"):
        click.echo(piece, nl=False)
    click.echo()


def _json_pieces(value: object, margin: str) -> Iterator[str]:
    parts: Iterable[tuple[str, object]]
    if isinstance(value, Iterator):
        brackets, parts = "[]", (("", item) for item in value)
    elif isinstance(value, dict) and _holds_iterator(value, _DEEPEST_ITERATOR):
        brackets, parts = "{}", ((f"{json.dumps(name)}: ", item) for name, item in value.items())
    else:
        yield json.dumps(value, indent=len(_GAP), allow_nan=False).replace("\n", margin)
        return
    before = brackets[0]
    for label, item in parts:
        yield f"{before}{margin}{_GAP}{label}"
        yield from _json_pieces(item, margin + _GAP)
        before = ","
    yield margin + brackets[1] if before == "," else brackets


def _holds_iterator(value: object, depth: int) -> bool:
    inner = value.values() if depth and isinstance(value, dict) else ()
    return isinstance(value, Iterator) or any(_holds_iterator(each, depth - 1) for each in inner)


def moment(at: datetime) -> str:
    return in_utc(at)


def ago(at: datetime) -> str:
    seconds = (datetime.now(UTC) - at).total_seconds()
    return f"in {span(-seconds)}" if seconds < -1 else f"{span(seconds)} ago"


def when(at: datetime) -> str:
    return f"{moment(at)} ({ago(at)})"


class Advance(Protocol):
    def __call__(self, steps: int = 1, /) -> None: ...


@contextmanager
def progress(what: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal. A log gets a line now and then."""
    if not sys.stderr.isatty():
        yield _Lines(what, total)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda steps=1: bar.advance(task, steps)


class _Lines:
    _EVERY = 5.0

    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._said_at = time.monotonic()

    def __call__(self, steps: int = 1, /) -> None:
        self._done += steps
        if time.monotonic() - self._said_at >= self._EVERY:
            self._said_at = time.monotonic()
            hint(f"{self._what}: {self._done:,} of {self._total:,}")


def _harmless(value: object) -> str:
    return value if isinstance(value, Styled) else line("" if value is None else str(value))


def _width(cell: str) -> int:
    return cell_len(click.unstyle(cell))
