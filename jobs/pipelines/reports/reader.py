"""Finds a report's files, and hands each to the reader for its format."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from ..evidence import Result
from .check_list import read_check_list
from .errors import BadReport, NotAReport
from .junit import read_junit
from .naming import Namer

MIB = 1024 * 1024
DEFAULT_LIMIT = 100 * MIB
MOST_FILES = 100_000
MOST_RESULTS = 500_000
# What may stand before a report's first sign: white space and byte order marks, however wide.
_LEAD = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def read_report(
    path: Path, *, root: Path | None = None, limit: int = DEFAULT_LIMIT
) -> list[Result]:
    """Every result in a file, or in a folder of files, with repeated ids not yet merged.

    `root` is the checkout that was tested, to which paths in ids are made relative.
    """
    try:
        return _read(path, Namer(root), limit)
    except OSError as error:
        raise BadReport(f"cannot be read ({error.strerror})") from None


def _read(path: Path, namer: Namer, limit: int) -> list[Result]:
    if not path.exists():
        raise BadReport("was not written")
    in_folder = path.is_dir()
    files = _files_in(path) if in_folder else [path]
    # A pipe or a device would never end.
    if not all(file.is_file() for file in files):
        raise BadReport("is not a regular file")
    if sum(file.stat().st_size for file in files) > limit:
        raise BadReport(f"is larger than the limit of {limit:,} bytes (max_report_bytes)")

    results: list[Result] = []
    reports = 0
    for file in files:
        try:
            for result in _read_file(file, namer):
                results.append(result)
                if len(results) > MOST_RESULTS:
                    raise BadReport(f"holds more than {MOST_RESULTS:,} tests")
            reports += 1
        except BadReport as error:
            if not in_folder:
                raise
            if not isinstance(error, NotAReport):
                raise BadReport(f"has a file, {file.name}, that {error}") from None
    if not reports:
        raise BadReport("is a folder with no JUnit XML or JSON report in it")
    return results


def _files_in(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, _, names in os.walk(folder):
        files += (Path(parent, name) for name in names if name.lower().endswith((".xml", ".json")))
        if len(files) > MOST_FILES:
            raise BadReport(f"is a folder of more than {MOST_FILES:,} files")
    return sorted(files)


def _read_file(file: Path, namer: Namer) -> Iterator[Result]:
    with file.open("rb") as stream:
        blocks = iter(partial(stream.read, MIB), b"")
        first = next((block for block in blocks if block.lstrip(_LEAD)), b"")
        match first.lstrip(_LEAD)[:1]:
            case b"":
                raise BadReport("is empty")
            case b"<":
                yield from read_junit(first, blocks, namer)
            case b"{" | b"[":
                yield from read_check_list(chain([first], blocks))
            case _:
                # None of it is quoted: a secret that is cut short would not be redacted.
                raise BadReport("is neither JUnit XML nor JSON")
