"""One checkout, set up once, in which the verifier runs as often as the judge needs."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ....config.pipeline_file import CommandPipeline
from ...base.text import storable
from ..checkouts.git import Git
from ..checkouts.mirror import Mirror
from ..checkouts.workspace import Workspace, remove
from ..evidence import Result, Role, Tree, Trial, merge
from ..judge.standing import DESCRIPTIONS
from ..judge.wording import short
from ..reports.errors import BadReport
from ..reports.reader import read_report
from ..reports.runners import invocation, unbuilt_packages
from ..runner import Order
from .edits import Homes
from .file_roles import Layout
from .launcher import Launcher

_LARGEST_FILE = 16 * 1024 * 1024
# New contents by path. `None` takes a file away.
Files = Mapping[str, bytes | None]


@dataclass(frozen=True)
class Site:
    """What the benches of one step share."""

    spec: CommandPipeline
    workspace: Workspace
    mirror: Mirror
    launcher: Launcher
    order: Order

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.mirror.git, self.spec)

    @cached_property
    def has_src_layout(self) -> bool:
        """Python would find such a project where it is installed, and test that on every tree.

        The base decides, so that no worker can turn this off.
        """
        listed = self.mirror.git.answer("ls-tree", "--name-only", f"{self.order.base_commit}:src")
        modules = {name.removesuffix(".py") for name in (listed or "").splitlines()}
        return bool(modules) and modules.isdisjoint({"__init__", *sys.stdlib_module_names})

    def files_of(self, commit: str) -> list[str]:
        return self.mirror.git("ls-tree", "-r", "-z", "--name-only", commit).split("\0")[:-1]

    def scratch(self, stack: ExitStack) -> Path:
        return stack.enter_context(self.workspace.scratch(self.order.assignment.todo.id))


class Bench:
    """It lasts as long as `stack`. `first` is put in place before `setup` runs."""

    def __init__(
        self, site: Site, stack: ExitStack, tree: Tree, commit: str, first: Files | None = None
    ) -> None:
        self._site, self.tree, self.commit = site, tree, commit
        site.launcher.output.note(f"{DESCRIPTIONS[tree]}, {short(commit)}")
        self.git: Git = site.mirror.check_out(site.scratch(stack) / "checkout", commit)
        self._root, self._clock = self.git.folder.resolve(), int(time.time())
        self._hidden: list[str] = []
        self._has_run = False
        self._put(first or {})
        self.problem = site.launcher.set_up(self.git.folder)

    @cached_property
    def homes(self) -> Homes:
        paths = filter(self._site.layout.is_test_path, self._site.files_of(self.commit))
        return Homes(
            [*paths, *self._hidden], lambda path: (self.read(path) or b"").decode(errors="replace")
        )

    def run(self, why: str = "") -> Trial:
        site, folder = self._site, self.git.folder
        if self.problem and self._has_run and not self._hidden:
            self.problem = site.launcher.set_up(folder)
        self._has_run = True
        if self.problem:
            # One side's tests may not compile with the other's source.
            is_mixed = self.tree in (Tree.CONTROL, Tree.RECHECK)
            return Trial(self.tree, commit=self.commit, problem=self.problem, crashed=is_mixed)
        if why:
            site.launcher.output.note(f"{self.tree}, {why}")
        # A launcher for each run, since what hidden tests print must go nowhere.
        order = replace(site.order, log=(lambda _: None) if self._hidden else self._pass_on)
        launcher = Launcher(site.spec, site.workspace, order)
        with ExitStack() as stack, closing(launcher.output):
            report = site.scratch(stack) / "report.xml"
            words, env, given = invocation(site.spec.verifier, site.scratch(stack))
            imports = folder / "src" if site.has_src_layout else None
            ending = launcher.run(
                Role.VERIFIER, words, folder, report=report, imports=imports, more=env, given=given
            )
            trial, problem = Trial(self.tree, ending.status, commit=self.commit), ending.problem
            if problem is None:
                try:
                    results = read_report(report, root=folder, limit=site.workspace.report_limit)
                except BadReport as error:
                    fault = "cannot be read" if self._hidden else f"{error}{self._hint(report)}"
                    problem = f"exited {ending.status}, and its report {fault}"
                    trial = replace(trial, crashed=bool(ending.status) and not report.exists())
                else:
                    if ending.status and (folder / "go.mod").exists():
                        results += unbuilt_packages(launcher.output.text(), results)
                    return replace(trial, results=merge(self._as_stored(results)))
            said = problem if self._hidden else launcher.with_last_words(problem)
            return replace(trial, problem=said)

    def hide(self, tests: Mapping[str, str], others: Files) -> None:
        """Adds hidden tests. Code that ran beside them may have copied them, so this is final."""
        self._put(others)
        self._put({path: text.encode(errors="replace") for path, text in tests.items()})
        self._hidden = list(tests)
        vars(self).pop("homes", None)

    @contextmanager
    def edited(self, files: Files) -> Iterator[None]:
        originals = {path: self.read(path) for path in files}
        kept = {path: content for path, content in originals.items() if content is not None}
        modes = {path: (self._root / path).stat().st_mode for path in kept}
        self._put({path: files[path] for path in kept})
        yield
        self._put(kept, modes)

    def read(self, path: str) -> bytes | None:
        """A plain file of the checkout. Links are the worker's, and may lead anywhere."""
        file = self._root / path
        try:
            is_plain = Path(os.path.realpath(file)) == file and file.is_file()
            return file.read_bytes() if is_plain and file.stat().st_size < _LARGEST_FILE else None
        except OSError:
            return None

    def _put(self, files: Files, modes: Mapping[str, int] = {}) -> None:
        # Caches and builds know a file by its size and the second in which it was written.
        self._clock = max(self._clock + 1, int(time.time()) + 1)
        for path, content in files.items():
            *folders, name = parts = path.split("/")
            if not {"", ".", ".."}.isdisjoint(parts):
                raise ValueError(f"{path!r} is not a path inside the tree")
            file = self._folder(folders) / name
            was_plain = not file.is_symlink() and file.is_file()
            mode = modes.get(path) or (file.stat().st_mode if was_plain else 0o644)
            _clear(file)
            if content is not None:
                file.write_bytes(content)
                file.chmod(mode & 0o777)
                os.utime(file, (self._clock, self._clock))

    def _folder(self, names: list[str]) -> Path:
        """Makes that folder inside the checkout, whatever stands in its way."""
        folder = self._root
        for name in names:
            real = Path(os.path.realpath(folder / name))
            if not (real.is_relative_to(self._root) and real.is_dir()):
                real = folder / name
                _clear(real)
                real.mkdir()
            folder = real
            folder.chmod(folder.stat().st_mode | 0o700)
        return folder

    def _as_stored(self, results: list[Result]) -> list[Result]:
        """Ids must be those of the baseline's evidence, from which secrets were removed."""

        def clean(text: str) -> str:
            return storable(self._site.launcher.redactor(text))

        ids = "\n".join(each.id for each in results)
        return results if clean(ids) == ids else [it._replace(id=clean(it.id)) for it in results]

    def _pass_on(self, text: str) -> None:
        self._site.launcher.output.write(text.encode(errors="replace"))
        self._site.launcher.output.flush()

    def _hint(self, report: Path) -> str:
        if report.exists() or any("{report}" in word for word in self._site.spec.verifier):
            return ""
        return " (its command has no {report}, the path to write to)"


def _clear(path: Path) -> None:
    if not path.is_symlink() and path.is_dir():
        remove(path)
    else:
        path.unlink(missing_ok=True)
