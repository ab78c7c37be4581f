"""Decides what each command of a pipeline sees of this host."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ....config.errors import SetupError
from ....config.local import bubblewrap
from ....config.pipeline_file import CommandPipeline, Sandbox
from . import toolchains
from .mounts import Mounts
from .own import Own, is_own, secret_settings, sockets
from .paths import SYSTEM, follow, holder, is_in, overlap

# Tools write where these point, so they are of use only if that is in the fresh home, or listed.
_PLACES_TO_WRITE = re.compile("XDG_[A-Z]+_HOME|GOPATH|CARGO_HOME")
# The runtime's own git obeys these when it fetches and pushes.
_GIT_SETTINGS = ("~/.gitconfig", "~/.config/git", "~/.ssh")


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where one command runs."""

    checkout: Path
    # Holds the home and the /tmp that all commands in this checkout share.
    fresh: Path
    # The checkout is the todo's worktree, not one that is verified.
    is_for_work: bool
    given: Sequence[Path] = ()
    # Folders that the command sees, each with the one that really takes what it writes there.
    outlets: Sequence[tuple[Path, Path]] = ()


class View:
    """Raises `SetupError` if the sandbox cannot start here, or would show what it must not."""

    def __init__(
        self,
        spec: CommandPipeline,
        listed: Sandbox,
        own: Own,
        env: Mapping[str, str],
        pipelines: Mapping[str, CommandPipeline],
    ) -> None:
        self._listed, self._own = listed, own
        # A worker could swap the inner of two for a link, which would then lead anywhere.
        self._writable = [
            path
            for path in dict.fromkeys(listed.writable)
            if not holder(path, set(listed.writable) - {path})
        ]
        self._toolchains = self._showable(toolchains.on_path(env, own))
        # Each path that a worker must leave alone, and who reads it.
        self._trusted: dict[str, str] = {}
        if self._writable:
            for name, other in pipelines.items():
                reader = f"the pipeline {name!r}"
                self._trusted |= dict.fromkeys(self._read_to_judge(other, env), reader)
            ours = (*self._read_to_judge(spec, env), *self._read_by_all(env))
            self._trusted |= dict.fromkeys(ours, "the verifier or Onceproof")
        if fault := next(self._faults(), None):
            raise SetupError(fault)
        self._bwrap = bubblewrap.program()

    def enclose(
        self, name: str, command: Sequence[str], env: Mapping[str, str], place: Place
    ) -> tuple[list[str], dict[str, str]]:
        """The words that go before a step's or a gate's command, and its environment there."""
        mounts = Mounts()
        for path in filter(os.path.exists, (*SYSTEM, "/etc/resolv.conf")):
            mounts.read(mounts.reach(path))
        named = self._showable(toolchains.named_by(command, env, self._own))
        for real, links in (*self._toolchains, *named):
            mounts.link(links)
            mounts.read(real)
        for path in filter(os.path.exists, (*self._listed.readable, *map(str, place.given))):
            mounts.read(mounts.reach(path))
        home = _home(env, self._own)
        mounts.replace(mounts.reach("/tmp"), place.fresh / "tmp")
        mounts.replace("/var/tmp", place.fresh / "var")
        mounts.replace(mounts.reach(home), place.fresh / "home")
        self._add_writable(mounts, place)
        for seen, taker in place.outlets:
            mounts.replace(mounts.reach(seen), taker)
        mounts.write(mounts.reach(place.checkout))
        mounts.cover((*self._own.closed, *self._own.private))
        mounts.cover((*secret_settings(self._own.passwords), *sockets()))
        words = [str(self._bwrap), *bubblewrap.ISOLATION]
        words += ["--share-net"] if name in self._listed.network else []
        words += ["--proc", "/proc", "--dev", "/dev", *mounts.options(), "--remount-ro", "/"]
        usable = (home, *self._listed.readable, *self._writable)
        kept = {
            variable: value
            for variable, value in env.items()
            if not _PLACES_TO_WRITE.fullmatch(variable) or holder(value, usable)
        }
        words += ["--chdir", str(place.checkout), "--"]
        return words, {**kept, "HOME": home, "TMPDIR": "/tmp"}

    def _add_writable(self, mounts: Mounts, place: Place) -> None:
        for number, path in enumerate(self._writable):
            real = mounts.reach(path)
            if not os.path.exists(real):
                os.makedirs(real, exist_ok=True)
            if place.is_for_work:
                mounts.write(real)
                for package in toolchains.linked_from(real, self._trusted):
                    mounts.read(package)
            elif os.path.isdir(real):
                mounts.replace(real, place.fresh / f"writable-{number}")

    def _showable(self, paths: set[str]) -> list[tuple[str, dict[str, str]]]:
        followed = (follow(path) for path in paths if os.path.isdir(path) or os.path.isfile(path))
        return [(real, links) for real, links in followed if self._own.may_show(real)]

    def _faults(self) -> Iterator[str]:
        for key, paths in (("readable", self._listed.readable), ("writable", self._writable)):
            for path in paths:
                real = os.path.realpath(path)
                ours = (*self._own.closed, *self._own.private)
                inside = next((each for each in ours if is_in(each, real)), None)
                if exposed := inside or self._own.closed_part(real):
                    yield (
                        f"sandbox.{key} has {path}, which would expose {exposed}. "
                        "List only the files or folders that the commands need."
                    )
        for path in self._writable:
            if shared := overlap(os.path.realpath(path), sorted(self._trusted)):
                yield (
                    f"sandbox.writable has {path}, so a worker could change {shared}, which "
                    f"{self._trusted[shared]} reads. Let `setup` install into the checkout."
                )

    def _read_to_judge(self, spec: CommandPipeline, env: Mapping[str, str]) -> set[str]:
        """Also what is not there yet, since a worker could make it."""
        commands = (*spec.setup, spec.verifier, *spec.gates.values())
        named = (path for each in commands for path in toolchains.named_by(each, env, self._own))
        shown = [(real, links) for real, links in map(follow, named) if self._own.may_show(real)]
        shown += map(follow, spec.sandbox.readable if spec.sandbox else ())
        return {path for real, links in shown for path in (real, *links)}

    def _read_by_all(self, env: Mapping[str, str]) -> set[str]:
        """What every command, or the runtime itself, reads."""
        folders = filter(os.path.isabs, env.get("PATH", "").split(os.pathsep))
        others = (*SYSTEM, *folders, sys.prefix, *_GIT_SETTINGS)
        shown = (*self._toolchains, *(follow(os.path.expanduser(path)) for path in others))
        return {path for real, links in shown for path in (real, *links)}


def _home(env: Mapping[str, str], own: Own) -> str:
    """The fresh home stands where the real one does, so that `~` leads to what is listed."""
    home = next(filter(os.path.isabs, (env.get("HOME", ""), *own.homes)), "/")
    real = os.path.realpath(home)
    is_usable = is_own(real) and real != "/tmp" and not holder(real, (*SYSTEM, "/dev", "/proc"))
    return home if is_usable else "/tmp/home"
