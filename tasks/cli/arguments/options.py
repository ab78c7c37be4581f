"""Options and types of value that several commands take."""

import getpass
import json
import os
import re
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from ....config.text_files import NotText, text_of
from ..output.failures import BadUsage

F = TypeVar("F", bound=Callable[..., Any])

_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_SECONDS_IN)})", re.ASCII)
_LONGEST = 100 * 365 * 86_400
_LARGEST_FILE = 64 * 2**20


def _seconds(text: str) -> float | None:
    match = _DURATION.fullmatch("0s" if text == "0" else text.strip())
    seconds = float(match[1]) * _SECONDS_IN[match[2]] if match else None
    return seconds if seconds is not None and seconds <= _LONGEST else None


def duration(text: str) -> float:
    """A bare number is refused: 30 could be days or seconds."""
    if (seconds := _seconds(text)) is None:
        raise ValueError(f"{text!r} is not a length of time, such as 90s, 15m, 12h or 30d.")
    return seconds


def patience(text: str) -> float:
    """Like `duration`, where a bare number means seconds."""
    return duration(f"{text}s" if str(text).replace(".", "", 1).isdigit() else text)


def moment(text: str) -> datetime:
    if (seconds := _seconds(text)) is not None:
        return datetime.now(UTC) - timedelta(seconds=seconds)
    try:
        given = datetime.fromisoformat(text)
        if 1970 <= given.year < 9999:
            # Times are printed in UTC, so that is what one without an offset means.
            return given if given.tzinfo else given.replace(tzinfo=UTC)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is neither an age, such as 2h, nor a time: 2030-01-31T09:00Z.")


def json_value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        raise ValueError("""it is not JSON. Write it like '{"id": 7}' or '"text"'.""") from None


def read_text(path: str) -> str:
    """A UTF-8 file; `-` is standard input."""
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise BadUsage(f"{path} is larger than {_LARGEST_FILE // 2**20} MiB.")
        return text_of(content)
    except OSError as error:
        raise BadUsage(f"{path} cannot be read: {error.strerror}.") from None
    except NotText as error:
        raise BadUsage(f"{path}: {error}") from None


def _login_name() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def _person(text: str) -> str:
    if not text.strip() or len(text) > 255:
        raise ValueError("it must name who decides, in 1 to 255 characters.")
    return text


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
by = click.option(
    "--by",
    type=_person,
    default=_login_name,
    metavar="NAME",
    help="Who decides, for the record.  [default: your login name]",
)
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
dry_run = click.option("--dry-run", is_flag=True, help="Only show what would be done.")
since = click.option(
    "--since", type=moment, metavar="WHEN", help="Created since then: 2h, 3d or a time in UTC."
)
limit = click.option(
    "--limit",
    type=click.IntRange(1, 1_000_000),
    default=100,
    metavar="N",
    help="How many to print.  [default: 100]",
)
after = click.option("--after", metavar="KEY", help="Go on after the last one of a page.")
