"""Records what a checkout holds, committed or not, except what git ignores.

`git add` would run git inside each nested repository, under that one's configuration.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import guest, lfs
from .git import GITLINK, Git, scratch_index


@dataclass(frozen=True)
class Snapshot:
    tree: str
    # The commit that the checkout's own `.git` is at.
    head: str | None
    # Submodules and other repositories inside it, by path. The tree has none of their files.
    nested: dict[str, "Snapshot"]


def take(git: Git, commit: str | None, store: Path) -> Snapshot:
    """The files of `commit` count even if they are ignored. LFS content goes to `store`."""
    with scratch_index() as index:
        if commit:
            # A copy of the index spares hashing every file.
            with suppress(FileNotFoundError):
                shutil.copy2(git.directory / "index", index["GIT_INDEX_FILE"])
            git("read-tree", "--reset", commit, env=index)

        def listed(*arguments: str) -> list[str]:
            return git(*arguments, "-z", env=index).split("\0")[:-1]

        def update(paths: list[str], *options: str) -> None:
            if paths:
                stdin = "".join(f"{path}\0" for path in paths)
                git("update-index", "-z", *options, stdin=stdin, env=index)

        staged = listed("ls-files", "--stage")
        links = [entry.split("\t", 1)[1] for entry in staged if entry.startswith(GITLINK)]
        submodules = [path for path in links if is_folder(git.folder, path)]
        fields = listed("diff-files", "--name-status", "--no-renames", "--ignore-submodules=all")
        status = dict(zip(fields[1::2], fields[::2], strict=True))
        gone = {path for path in status if status[path] == "D" or is_folder(git.folder, path)}
        gone = {*gone, *links} - {*submodules}
        update(sorted(gone), "--force-remove", "--stdin")

        others = listed("ls-files", "--others", "--exclude-standard")
        repositories = [path[:-1] for path in others if path.endswith("/")]
        files = {*status} - gone - {*links} | {path for path in others if not path.endswith("/")}
        pointers = _pointers(git, lfs.among(git, files, index), store)
        update(sorted(files - {*pointers}), "--add", "--replace", "--stdin")
        update(list(pointers.values()), "--replace", "--index-info")
        tree = git("write-tree", env=index)
    nested = {
        path: take(Git(git.folder / path, directory=git.directory), None, store)
        for path in (*submodules, *repositories)
    }
    return Snapshot(tree, guest.head_of(git.folder), nested)


def is_folder(checkout: Path, name: str) -> bool:
    path = checkout.resolve() / name
    return path.is_dir() and path.resolve() == path


def _pointers(git: Git, paths: list[str], store: Path) -> dict[str, str]:
    """The index's line for each file that LFS takes."""
    lines = {}
    for path in paths:
        if (file := guest.plain_file(git.folder, path)) and (pointer := lfs.keep(file, store)):
            blob = git("hash-object", "-w", "--stdin", stdin=pointer)
            lines[path] = f"{'100755' if file.stat().st_mode & 0o100 else '100644'} {blob}\t{path}"
    return lines
