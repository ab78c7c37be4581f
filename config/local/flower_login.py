"""The login of the local Flower. Every user of the machine can reach its port."""

import getpass
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .private_file import write_private

# Flower splits its setting at commas and colons.
_KEPT = re.compile(r"([\w.@-]+):([0-9a-f]{32})\n", re.ASCII)


class Login(NamedTuple):
    user: str
    password: str


def kept_login(file: Path) -> Login:
    """The same at every start, so that a browser can remember it, unless others could read it."""
    with suppress(OSError, ValueError):
        if not file.stat().st_mode & 0o077 and (kept := _KEPT.fullmatch(file.read_text())):
            return Login(kept[1], kept[2])
    login = Login(_owner(), secrets.token_hex(16))
    write_private(file, f"{login.user}:{login.password}\n")
    return login


def _owner() -> str:
    """Decisions in the tab are recorded under this name."""
    try:
        return re.sub(r"[^\w.@-]", "_", getpass.getuser(), flags=re.ASCII)
    except (KeyError, OSError):
        return "owner"
