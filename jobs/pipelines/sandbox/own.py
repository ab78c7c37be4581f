"""What belongs to Onceproof, to the app and to the user, and so is no command's to see."""

import functools
import os
import pwd
import re
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from .paths import SYSTEM, holder, is_in

_IN_URL = re.compile(r"://[^\s:/@]*(:([^\s/]+)@[^\s/?;@]*)")
_AS_OPTION = re.compile(r"\bpassword\s*=\s*(?:'([^']*)'|([^\s&]+))")
# A worker may be started in one of these, or keep its pipeline file there. They stay the system's.
_SHARED = re.compile(r"/|/usr(/local)?(/(s?bin|lib|lib64|share|etc))?")
_LARGEST_SETTINGS = 64 * 1024
_LOOK_AGAIN_SECONDS = 60


@dataclass(frozen=True)
class Own:
    # No part of these is ever shown.
    closed: tuple[str, ...] = ()
    # These are never shown whole, but may hold a virtualenv or a script that a command needs.
    private: tuple[str, ...] = ()
    # Each in the form that gives it away.
    passwords: tuple[str, ...] = ()

    @functools.cached_property
    def homes(self) -> list[str]:
        found = [os.environ.get("HOME", "")]
        with suppress(KeyError):
            found.append(pwd.getpwuid(os.geteuid()).pw_dir)
        return [os.path.realpath(home) for home in found if os.path.isabs(home)]

    @functools.cached_property
    def _scratch(self) -> re.Pattern[str]:
        """Other checkouts and their reports."""
        start = os.path.join(os.path.realpath(tempfile.gettempdir()), "onceproof-")
        return re.compile(rf"{re.escape(start)}([0-9a-f]{{16,32}}-|index-)")

    def on_this_host(self, workspace: str, repo: str) -> "Own":
        """With what every installation has, and with real paths."""
        closed = [*self.closed, workspace, "/proc", "/dev"]
        private = [*self.private, *self.homes, tempfile.gettempdir(), "/tmp"]
        if os.path.isabs(repo):
            private.append(repo)
            closed.append(f"{repo}/.git" if os.path.lexists(f"{repo}/.git") else repo)
        return Own(
            tuple(dict.fromkeys(map(os.path.realpath, closed))),
            tuple(path for path in dict.fromkeys(map(os.path.realpath, private)) if is_own(path)),
            self.passwords,
        )

    def closed_part(self, real: str) -> str | None:
        """The closed file or folder that this path is, or lies in."""
        return real if self._scratch.match(real) else holder(real, self.closed)

    def may_show(self, real: str) -> bool:
        """For a path that nobody listed. What it holds of ours is then covered."""
        if real == "/" or real in self.private or self.closed_part(real):
            return False
        return bool(holder(real, SYSTEM)) or not any(is_in(home, real) for home in self.homes)


def is_own(folder: str) -> bool:
    return folder not in SYSTEM and not _SHARED.fullmatch(folder)


def passwords_in(addresses: Iterable[str]) -> Iterator[str]:
    """A password such as `postgres` is also a word, so it counts only with its server's name."""
    for address in addresses:
        for with_server, written in _IN_URL.findall(address):
            yield from {written, unquote(written)} if _is_rare(written) else [with_server]
        for quoted, bare in _AS_OPTION.findall(address):
            yield from filter(_is_rare, [quoted or bare])


def _is_rare(password: str) -> bool:
    return len(password) >= (12 if password.isalpha() else 8)


def secret_settings(passwords: tuple[str, ...]) -> list[str]:
    """What /etc holds that is not for every user, or that has one of our passwords."""
    found = _secret_settings(passwords, int(time.monotonic() // _LOOK_AGAIN_SECONDS))
    return [path for path in found if os.path.exists(path)]


@functools.lru_cache(maxsize=4)
def _secret_settings(passwords: tuple[str, ...], _period: int) -> list[str]:
    return list(secrets_under("/etc", [os.fsencode(password) for password in passwords]))


def secrets_under(folder: str, passwords: list[bytes]) -> Iterator[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in (entry for entry in entries if not entry.is_symlink()):
        with suppress(OSError):
            facts = entry.stat()
            if not facts.st_mode & stat.S_IROTH:
                yield from [entry.path] if os.access(entry.path, os.R_OK) else []
            elif entry.is_dir():
                yield from secrets_under(entry.path, passwords)
            elif passwords and entry.is_file() and facts.st_size <= _LARGEST_SETTINGS:
                with open(entry.path, "rb") as file:
                    content = file.read()
                yield from [entry.path] if any(each in content for each in passwords) else []


def sockets() -> set[str]:
    """Where this host's servers listen. A read-only mount does not keep anyone from connecting."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        names = set(map(os.fsdecode, re.findall(rb"(?m)^(?:\S+ +){7}(/.*)$", table.read())))
        # A name may be that of another sandbox's socket, and stand for some other file here.
        return {os.path.realpath(name) for name in names if _is_socket(name)}
    return set()


def _is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False
