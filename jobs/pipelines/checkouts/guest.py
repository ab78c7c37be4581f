"""The `.git` inside a checkout, which is its commands' to use.

Once a command has run, git is never pointed at it again: its configuration, hooks, alternates and
replace refs are the command's. Its refs and objects are read as plain files.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from . import lfs
from .git import EMAIL, NAME, Git, GitError, append, initialise
from .workspace import remove

_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx)")
_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LARGEST_REFS = 64 * 1024 * 1024


def make(
    own: Git,
    commit: str,
    branch: str | None,
    refs: Mapping[str, str],
    history: tuple[Path, str] | None,
) -> None:
    """It holds what `commit` and `refs` lead to, and borrows the history of a base, if given."""
    guest = Git(own.folder)
    remove(guest.directory)
    initialise(guest, like=own.directory, hashes=len(commit))
    settings = f"[user]\n\tname = {NAME}\n\temail = {EMAIL}"
    append(guest.directory / "config", settings + (lfs.FILTER if lfs.is_installed() else ""))
    wanted = {commit, *refs.values()}
    if history:
        objects, base = history
        append(guest.directory / "objects/info/alternates", str(objects))
        wanted = {*wanted - {base}, f"^{base}"}
    if any(not each.startswith("^") for each in wanted):
        pack = str(guest.directory / "objects/pack/pack")
        own("pack-objects", "--quiet", "--revs", pack, stdin="".join(f"{w}\n" for w in wanted))
    if branch:
        refs = {**refs, f"refs/heads/{branch}": commit}
    (guest.directory / "HEAD").write_text(
        f"ref: refs/heads/{branch}\n" if branch else f"{commit}\n"
    )
    if refs:
        guest("update-ref", "--stdin", stdin="".join(f"create {r} {i}\n" for r, i in refs.items()))
    shutil.copy2(own.directory / "index", guest.directory)


def branch_of(checkout: Path) -> str | None:
    head = _text(checkout, ".git/HEAD")
    return head.removeprefix("ref: refs/heads/") if head.startswith("ref: refs/heads/") else None


def head_of(checkout: Path) -> str | None:
    if branch := branch_of(checkout):
        ref = f"refs/heads/{branch}"
        packed = re.search(rf"(?m)^(\w+) {re.escape(ref)}$", _text(checkout, ".git/packed-refs"))
        found = _text(checkout, f".git/{ref}") or (packed[1] if packed else "")
    else:
        found = _text(checkout, ".git/HEAD")
    return found if _ID.fullmatch(found) else None


def take_commits(own: Git, start: str) -> str:
    """Copies in what the command committed after `start`, and returns the last of it.

    A history that is damaged, or that does not go on from `start`, is left behind.
    """
    head = head_of(own.folder)
    if head in (None, start):
        return start
    with tempfile.TemporaryDirectory(dir=own.directory) as name, suppress(GitError):
        quarantine = Path(name)
        _link_objects(own.folder, quarantine / "objects")
        borrowing = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{quarantine.name}/objects"}
        bare, pack = Git(own.directory, bare=True), quarantine / "new.pack"
        with (
            bare.reading(
                "pack-objects", "--revs", "--stdout", stdin=f"{head}\n^{start}\n", env=borrowing
            ) as packed,
            pack.open("wb") as file,
        ):
            shutil.copyfileobj(packed, file)
        # This names each object by its content, whatever its file was called.
        bare("index-pack", "--strict", "--stdin", stdin=pack)
        bare("rev-list", "--quiet", "--objects", f"{head}^{{commit}}", f"^{start}")
        bare("merge-base", "--is-ancestor", start, str(head))
        return bare("rev-parse", f"{head}^{{commit}}")
    return start


def plain_file(checkout: Path, name: str) -> Path | None:
    """A file that is really in the checkout. A link could lead to what only the runtime sees."""
    path = checkout.resolve() / name
    with suppress(OSError, ValueError):
        if Path(os.path.realpath(path)) == path and path.is_file():
            return path
    return None


def _text(checkout: Path, name: str) -> str:
    with suppress(OSError):
        if path := plain_file(checkout, name):
            with path.open("rb") as file:
                return os.fsdecode(file.read(_LARGEST_REFS)).strip()
    return ""


def _link_objects(checkout: Path, quarantine: Path) -> None:
    objects = checkout / ".git/objects"
    (quarantine / "pack").mkdir(parents=True)
    for name in (str(path.relative_to(objects)) for path in objects.glob("*/*")):
        if _OBJECT_FILE.fullmatch(name) and (path := plain_file(checkout, f".git/objects/{name}")):
            (quarantine / name).parent.mkdir(exist_ok=True)
            (quarantine / name).symlink_to(path)
