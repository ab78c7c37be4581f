"""This host's copy of a pipeline's repository, and all traffic with the original."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...base.redaction import Redactor
from ..judge.wording import last_words, short
from ..processes.output import Output
from ..processes.process import run_command
from . import guest, lfs, submodules
from .git import TIME_LIMIT, Git, GitError, append, environment, initialise
from .snapshot import is_folder
from .workspace import beside, locked, mirror_name, remove

# Long enough to outlast a dropped connection, short enough to report a wrong name at once.
_PAUSES = (0.2, 1.0)
_FETCH = ("fetch", "--quiet", "--update-shallow", "--force", "--no-recurse-submodules")
_AT_ONCE = 200


def history_of(mirror: Path) -> Path:
    """The bases alone, for commands to read. The mirror also has all work and hidden tests."""
    return mirror.with_suffix(".history")


class Mirror:
    """The repository's address is never written to disk, since it may hold a password.

    `base` is the commit that is trusted to say where submodules and LFS files come from.
    """

    def __init__(
        self,
        folder: Path,
        repo: str,
        timeout: float,
        should_stop: Callable[[], bool],
        base: str | None = None,
        log: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.git = Git(folder, bare=True)
        self._repo, self._should_stop, self._base, self._log = repo, should_stop, base, log
        self._timeout = max(timeout, TIME_LIMIT)
        self._out_of_reach: set[tuple[str, str]] = set()

    def pin(self, ref: str) -> str:
        """The commit that `ref` is at in the repository, now."""
        local = f"refs/fetched/{hashlib.sha256(ref.encode()).hexdigest()[:16]}"
        fetch = [*_FETCH, "--", self._repo, f"{ref}:{local}"]
        with self._writing(self.git) as lock:
            try:
                self._talk(self.git, fetch, holding=[lock])
            except GitError as error:
                if "client sha1; server sha256" not in str(error):
                    raise
                remove(self.git.folder)
                _make(self.git, hashes=64)
                self._talk(self.git, fetch, holding=[lock])
            return self.git("rev-parse", "--verify", f"{local}^{{commit}}")

    def obtain(self, commit: str, *refs: str) -> None:
        """Makes sure that `commit` is here, fetching `refs` in turn and at last the commit."""
        for ref in (*refs, commit):
            if self._has(commit):
                return
            try:
                self.pin(ref)
            except GitError as error:
                if ref == commit:
                    raise GitError(f"{short(commit)} cannot be fetched: {error}") from None

    def tip(self, branch: str) -> str | None:
        ref = f"refs/heads/{branch}"
        listed = self._talk(self.git, ["ls-remote", "--", self._repo, ref]).splitlines()
        return next((line.split()[0] for line in listed if line.endswith(f"\t{ref}")), None)

    def push(self, source: Git, commit: str, branch: str) -> None:
        # The branch is the todo's alone, and a lost attempt may have pushed to it.
        push = ("push", "--quiet", "--force", "--no-follow-tags", "--recurse-submodules=no")
        self._talk(source, [*push, "--", self._repo, f"{commit}:refs/heads/{branch}"])

    def upload(self, oids: Sequence[str]) -> None:
        """Sends LFS content from this mirror, before a push that points to it."""
        for at in range(0, len(oids), _AT_ONCE):
            self._lfs("push", "--object-id", self._address, *oids[at : at + _AT_ONCE])

    def fast_forward(self, commit: str, branch: str) -> None:
        """Without force: the repository refuses unless `commit` has all that `branch` has."""
        push = ("push", "--quiet", "--no-follow-tags", "--recurse-submodules=no")
        self._talk(self.git, [*push, "--", self._repo, f"{commit}:refs/heads/{branch}"])

    def head(self) -> str | None:
        """The branch that the repository's HEAD names."""
        listed = self._talk(self.git, ["ls-remote", "--symref", "--", self._repo, "HEAD"])
        named = (line for line in listed.splitlines() if line.startswith("ref: refs/heads/"))
        return next((line.split()[1].removeprefix("refs/heads/") for line in named), None)

    def check_out(self, folder: Path, commit: str, branch: str | None = None) -> Git:
        """A checkout, and the runtime's git for it, whose own folder stands beside it."""
        git = self.attach(folder, beside(folder, "git"), commit)
        self.fill(git, commit, branch)
        return git

    def attach(self, folder: Path, directory: Path, commit: str) -> Git:
        """A new git folder for a checkout. It borrows this mirror's objects."""
        git = Git(folder, directory=directory)
        remove(directory)
        initialise(git, hashes=len(commit), like=self.git.directory)
        append(directory / "objects/info/alternates", str(self.git.directory / "objects"))
        return git

    def fill(
        self, git: Git, commit: str, branch: str | None = None, refs: Mapping[str, str] = {}
    ) -> None:
        """Writes the commit's files, with its LFS files and submodules, and a new `.git`."""
        git("read-tree", "--reset", "-u", commit)
        self.give_git(git, commit, branch, refs)
        self._fill_lfs(git, commit)
        for path, its_commit in submodules.commits_in(git, commit).items():
            is_empty = is_folder(git.folder, path) and not any((git.folder / path).iterdir())
            if is_empty and (mirror := self.submodule(path, its_commit, commit)):
                directory = git.directory / "submodule"
                mirror.fill(mirror.attach(git.folder / path, directory, its_commit), its_commit)
                remove(directory)

    def give_git(self, git: Git, commit: str, branch: str | None, refs: Mapping[str, str]) -> None:
        """Puts the runtime's git at `commit`, and gives the commands a new `.git` there."""
        git("update-ref", "--no-deref", "HEAD", commit)
        # Builds often take their version from a tag.
        form = "--format=%(refname) %(objectname)"
        tags = self.git("for-each-ref", form, f"--merged={commit}", "refs/tags").split("\n")
        refs = {**dict(line.split(" ") for line in tags if line), **refs}
        guest.make(git, commit, branch, refs, self._history())

    def submodule(self, path: str, commit: str, within: str) -> "Mirror | None":
        """The mirror of a submodule of the commit `within`, if its repository has `commit`."""
        address = submodules.addresses_in(self.git, self._base or within, self._repo).get(path)
        if address is None or (address, commit) in self._out_of_reach:
            return None
        folder = self.git.folder.with_name(mirror_name(address))
        mirror = Mirror(folder, address, self._timeout, self._should_stop, log=self._log)
        try:
            mirror.obtain(commit, "HEAD")
        except GitError as error:
            # A clone works without it too, and often it is private or only holds the docs.
            self._log(f"[onceproof] the submodule {path} is left out: {error}\n")
            self._out_of_reach.add((address, commit))
            return None
        return mirror

    @property
    def _address(self) -> str:
        return f"file://{self._repo}" if self._repo.startswith("/") else self._repo

    def _fill_lfs(self, git: Git, commit: str) -> None:
        pointers = lfs.pointers_in(git)
        places = {path: self.git.directory / lfs.place_of(oid) for path, oid in pointers.items()}
        if not all(place.exists() for place in places.values()):
            self._lfs("fetch", self._address, commit)
        # The user's settings may leave some out.
        filled = [path for path, place in places.items() if place.exists()]
        for path in filled:
            shutil.copyfile(places[path], git.folder / path)
        if filled:
            # The commands' git is to forget the pointers' sizes, or it sees each file as changed.
            Git(git.folder)("read-tree", commit)

    def _lfs(self, *arguments: str) -> None:
        blob = f"--blob={self._base}:.lfsconfig"
        server = self._base and self.git.answer("config", "--no-includes", blob, "lfs.url")
        settings = ["-c", f"lfs.url={server}"] if server else []
        self._talk(self.git, ["lfs", *arguments], settings=settings)

    def _history(self) -> tuple[Path, str] | None:
        if not self._base or not self._has(self._base):
            return None
        history, ref = Git(history_of(self.git.folder), bare=True), f"refs/bases/{self._base}"
        if history.answer("rev-parse", "--verify", "--quiet", ref) is None:
            with self._writing(history, hashes=len(self._base)) as lock:
                fetch = [*_FETCH, "--no-tags", str(self.git.folder), f"{self._base}:{ref}"]
                self._talk(history, fetch, holding=[lock], is_remote=False)
        return history.directory / "objects", self._base

    def _has(self, commit: str) -> bool:
        return self.git.answer("cat-file", "-e", f"{commit}^{{commit}}") is not None

    @contextmanager
    def _writing(self, git: Git, hashes: int = 40) -> Iterator[int]:
        folder = git.folder
        with locked(folder, self._timeout, self._should_stop) as lock:
            if not folder.exists():
                _make(git, hashes)
            # No other git writes here while the lock is ours, so these are from a killed one.
            for stale in (*folder.glob("*.lock"), *folder.glob("refs/**/*.lock")):
                stale.unlink()
            yield lock

    def _talk(
        self,
        git: Git,
        arguments: list[str],
        holding: Sequence[int] = (),
        *,
        settings: Sequence[str] = (),
        is_remote: bool = True,
    ) -> str:
        for pause in (*_PAUSES, None):
            output = Output(Redactor(), 64 * 1024)
            ending = run_command(
                git.command(*settings, *arguments),
                cwd=git.folder,
                env=environment(is_remote=is_remote),
                timeout=self._timeout,
                output=output,
                should_stop=self._should_stop,
                holding=holding,
            )
            if ending.status == 0:
                return output.text()
            if pause is None or ending.problem:
                break
            time.sleep(pause)
        raise GitError(f"git {arguments[0]} {ending.complaint}: {last_words(output.ending())}")


def _make(git: Git, hashes: int) -> None:
    """It appears whole or not at all."""
    draft = git.folder.with_suffix(".new")
    remove(draft)
    initialise(Git(draft, bare=True), hashes=hashes)
    draft.rename(git.folder)
