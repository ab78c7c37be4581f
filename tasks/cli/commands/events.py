"""`onceproof events`."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import click

from ....jobs.snapshots import Event
from ....models.events import PROVISIONAL
from ...runtime import Runtime
from ..arguments import options
from ..output import following, screen, shapes
from ..output.operation_report import details
from ..target import current_target

_HEADER = ("cursor", "at", "type", "key", "details")


@click.command()
@click.option(
    "--since",
    type=click.IntRange(0, PROVISIONAL - 1),
    metavar="CURSOR",
    help="Begin after this event; 0 is the start.  [default: the latest events]",
)
@click.option("--key", metavar="KEY", help="Only those of this operation or todo.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new events, until Ctrl-C.")
@options.limit
@options.json_flag
def events(since: int | None, key: str | None, follow: bool, limit: int, as_json: bool) -> None:
    """Print the event log, oldest first.

    With --follow, --json prints one event on each line.

    \b
    onceproof -A shop events --follow
    onceproof -A shop events --since 4200 --limit 1000 --json
    """
    runtime = current_target().runtime
    if since is None:
        since = _before_latest(runtime, key, limit)
    if follow:
        with suppress(KeyboardInterrupt):
            _follow(runtime, since, key, as_json)
        return
    found = list(islice(_after(runtime, since, key), limit + 1))
    if as_json:
        screen.as_json([shapes.event(each) for each in found[:limit]])
    elif found:
        screen.table(map(_row, found[:limit]), _HEADER)
    else:
        screen.hint("There are no events.")
    if len(found) > limit:
        screen.hint(f"There are more. Go on with --since {found[limit - 1].cursor}")


def _before_latest(runtime: Runtime, key: str | None, limit: int) -> int:
    if key is None:
        return max(0, runtime.events.latest_cursor() - limit)
    latest = deque(_after(runtime, 0, key), maxlen=limit)
    return latest[0].cursor - 1 if latest else 0


def _after(runtime: Runtime, cursor: int, key: str | None) -> Iterator[Event]:
    while page := runtime.events.list(cursor, runtime.settings.max_page, key):
        yield from page
        cursor = page[-1].cursor


def _follow(runtime: Runtime, cursor: int, key: str | None, as_json: bool) -> None:
    size = runtime.settings.max_page
    page = runtime.events.list(cursor, size, key)
    while True:
        for event in page:
            cursor = event.cursor
            if as_json:
                screen.as_json(shapes.event(event), one_line=True)
            else:
                number, at, kind, *rest = _row(event)
                screen.table([(number, at, f"{kind:<25}", *rest)])
        if len(page) < size:
            time.sleep(following.PAUSE)
        page = following.through_outages(partial(runtime.events.list, cursor, size, key))


def _row(event: Event) -> tuple[object, ...]:
    return event.cursor, screen.moment(event.at), event.type, event.key, details(event)
