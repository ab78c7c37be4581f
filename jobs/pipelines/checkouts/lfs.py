"""Git LFS files, swapped with their pointers here.

The usual filter would obey a checkout's `.lfsconfig`, which a worker can write. So git-lfs only
carries content between the mirror and the repository.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .git import Git

LONGEST_POINTER = 1024
# For the commands' own git, whose home has no settings.
FILTER = """
[filter "lfs"]
\tclean = git-lfs clean -- %f
\tsmudge = git-lfs smudge -- %f
\tprocess = git-lfs filter-process
\trequired = true"""
_VERSION = "version https://git-lfs.github.com/spec/v1"
_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\noid sha256:([0-9a-f]{64})\r?\nsize \d+\s*")


def is_installed() -> bool:
    return shutil.which("git-lfs") is not None


def named_by(pointer: bytes) -> str | None:
    found = _POINTER.fullmatch(pointer)
    return found[1].decode() if found else None


def place_of(oid: str) -> str:
    """Within a git folder."""
    return f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def among(git: Git, paths: Iterable[str], env: dict[str, str]) -> list[str]:
    """Those of the paths that are regular files, and that the attributes give to LFS."""
    asked = "".join(f"{path}\0" for path in paths)
    if not asked or not is_installed():
        return []
    fields = git("check-attr", "-z", "--stdin", "filter", stdin=asked, env=env).split("\0")
    marked = (
        path for path, value in zip(fields[::3], fields[2::3], strict=False) if value == "lfs"
    )
    return [path for path in marked if not (git.folder / path).is_symlink()]


def pointers_in(git: Git) -> dict[str, str]:
    """The content that each pointer of a fresh checkout stands for, by its path."""
    if not is_installed():
        return {}
    paths = git("ls-files", "-z", "--", ":(attr:filter=lfs)").split("\0")
    return {path: oid for path in paths if (oid := _pointer_at(git.folder / path))}


def keep(file: Path, directory: Path) -> str | None:
    """Stores a file's content, and returns its pointer. None for what git would store as it is."""
    size = file.stat().st_size
    if not size or _pointer_at(file):
        return None
    with file.open("rb") as content:
        oid = hashlib.file_digest(content, "sha256").hexdigest()
    place = directory / place_of(oid)
    if not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory / "lfs") as draft:
            shutil.copyfile(file, Path(draft, oid)).rename(place)
    return f"{_VERSION}\noid sha256:{oid}\nsize {size}\n"


def _pointer_at(file: Path) -> str | None:
    if file.is_symlink() or not file.is_file() or file.stat().st_size > LONGEST_POINTER:
        return None
    return named_by(file.read_bytes())
