"""Turns what a command may see into bubblewrap's options."""

import os
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from .paths import follow


class _Kind(Enum):
    READ = auto()
    WRITE = auto()
    FRESH = auto()
    COVER = auto()
    LINK = auto()


class _Mount(NamedTuple):
    kind: _Kind
    source: str


class Mounts:
    """Each path is at its real place, with the links that lead there. Of two, the later counts."""

    def __init__(self) -> None:
        self._mounts: dict[str, _Mount] = {}

    def read(self, real: str) -> None:
        self._mounts[real] = _Mount(_Kind.READ, real)

    def write(self, real: str) -> None:
        self._mounts[real] = _Mount(_Kind.WRITE, real)

    def replace(self, real: str, fresh: Path) -> None:
        """Puts a folder of the command's own in this one's place."""
        fresh.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._mounts[real] = _Mount(_Kind.FRESH, str(fresh))

    def cover(self, paths: Iterable[str]) -> None:
        for real in paths:
            self._mounts.setdefault(real, _Mount(_Kind.COVER, real))

    def link(self, links: dict[str, str]) -> None:
        for place, target in links.items():
            self._mounts.setdefault(place, _Mount(_Kind.LINK, target))

    def reach(self, path: str | Path) -> str:
        """Makes the links on the way to a path, and returns where they lead."""
        real, links = follow(str(path))
        self.link(links)
        return real

    def options(self) -> Iterator[str]:
        """Also makes room for each mount that stands in a fresh folder."""
        made: dict[str, _Mount] = {}
        for place in sorted(self._mounts, key=lambda path: path.split("/")):
            mount = self._mounts[place]
            above = os.path.dirname(place)
            while above != "/" and above not in made:
                above = os.path.dirname(above)
            ground = made[above].kind if above in made else _Kind.COVER
            is_showing = ground in (_Kind.READ, _Kind.WRITE)
            if mount.kind is _Kind.COVER and not (is_showing and os.path.exists(place)):
                continue
            if is_showing and mount.kind in (_Kind.LINK, ground):
                continue
            if ground is _Kind.FRESH:
                spot = _clear(Path(made[above].source), os.path.relpath(place, above), mount)
                if mount.kind is _Kind.LINK:
                    spot.symlink_to(mount.source)
                    continue
            made[place] = mount
            yield from _options(place, mount)
        for place, mount in made.items():
            if mount.kind is _Kind.COVER and os.path.isdir(place):
                yield from ("--remount-ro", place)


def _options(place: str, mount: _Mount) -> tuple[str, ...]:
    match mount.kind:
        case _Kind.READ:
            return ("--ro-bind", mount.source, place)
        case _Kind.LINK:
            return ("--symlink", mount.source, place)
        case _Kind.COVER:
            return ("--tmpfs", place) if os.path.isdir(place) else ("--ro-bind", os.devnull, place)
    return ("--bind", mount.source, place)


def _clear(fresh: Path, relative: str, mount: _Mount) -> Path:
    """An earlier command could write here, and bubblewrap would follow a link that it left."""
    *folders, name = relative.split("/")
    for folder in folders:
        fresh /= folder
        if fresh.is_symlink() or not fresh.is_dir():
            fresh.unlink(missing_ok=True)
            fresh.mkdir()
    spot = fresh / name
    if spot.is_symlink() or not spot.is_dir():
        spot.unlink(missing_ok=True)
    elif mount.kind is _Kind.LINK or not os.path.isdir(mount.source):
        spot.rename(spot.with_name(f"{name}.{os.urandom(4).hex()}"))
    return spot
