"""Finds the server programs: the machine's own if it has them, else conda-forge's."""

import functools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from . import conda
from .account import Account

OLDEST_POSTGRES = 14
OLDEST_REDIS = 6

# Debian, Red Hat and Homebrew keep the server's programs off PATH.
_POSTGRES_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
)


@functools.cache
def postgres_folder() -> Path:
    """The folder that holds `postgres` and `initdb`."""
    for program in _postgres_candidates():
        if _major_version(program) >= OLDEST_POSTGRES and program.with_name("initdb").exists():
            return program.parent
    # Kept data opens only under the major version that wrote it, so this one must not drift.
    return conda.programs("postgresql", "17.*")


@functools.cache
def redis_program() -> Path:
    for name in ("redis-server", "valkey-server"):
        found = shutil.which(name)
        if found and _major_version(Path(found).absolute()) >= OLDEST_REDIS:
            return Path(found).absolute()
    return conda.programs("redis-server", ">=7") / "redis-server"


def _postgres_candidates() -> Iterator[Path]:
    if found := shutil.which("postgres"):
        yield Path(os.path.realpath(found))
    for pattern in _POSTGRES_FOLDERS:
        yield from sorted(Path("/").glob(f"{pattern}/postgres"), key=_major_version, reverse=True)


def _major_version(program: Path) -> int:
    """0 if it cannot be run, as when it sits in root's home."""
    try:
        banner = Account.unprivileged().run([program, "--version"]).stdout
    except OSError:
        return 0
    match = re.search(r"(?:\) |v=)(\d+)", banner)
    return int(match[1]) if match else 0
