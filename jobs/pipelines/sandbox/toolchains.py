"""Finds the files that a command's programs need, from its PATH and its words.

A program brings its installation, but not the folder that happens to hold it: `~/.cargo/bin`
stands beside a token, and `~/.local/bin` beside every application's data.
"""

import functools
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .own import Own
from .paths import SYSTEM, follow, holder

# A folder with one of these is an installation and nothing else: a virtualenv, conda, Go, a JDK,
# pyenv and its kin, Homebrew, Volta.
_MARKS = ("pyvenv.cfg", "conda-meta", "pkg/tool", "lib/modules", "shims", "Cellar", "tools/image")
_PARTS = ("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "NVM_DIR", "JAVA_HOME", "GOROOT", "RUSTUP_HOME"),
    *("LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
    "NODE_EXTRA_CA_CERTS",
)
_PATH_IN_SCRIPT = re.compile(r"(?<![\w.$}/-])/[^\s'\"`;&|<>()$]+")
_PACKAGE = Path(__file__).parents[3]


def on_path(env: Mapping[str, str], own: Own) -> set[str]:
    """What any command may run."""
    search = _Search(own)
    for folder in filter(os.path.isabs, env.get("PATH", "").split(os.pathsep)):
        with suppress(OSError):
            real = os.path.realpath(folder)
            search.found |= _led_to_by(folder, real, os.stat(real).st_mtime_ns, own)
    for name in _VARIABLES:
        search.found.update(filter(os.path.isabs, env.get(name, "").split(os.pathsep)))
    # It starts each command, and ends what that leaves.
    search.program(os.path.realpath(sys.executable))
    search.installation(sys.base_prefix)
    return search.found | _our_code()


def named_by(command: Sequence[str], env: Mapping[str, str], own: Own) -> set[str]:
    """The files and folders that are words of a command, and the programs within its words."""
    search = _Search(own)
    for word in command:
        search.found.update(filter(os.path.isabs, (word, word.partition("=")[2])))
        programs = [word, *_PATH_IN_SCRIPT.findall(word)]
        if re.fullmatch(r"[\w.+-]+", word):
            programs.append(shutil.which(word, path=env.get("PATH")) or "")
        for path in programs:
            if os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK):
                search.program(path)
    return search.found


def linked_from(cache: str, installations: Iterable[str]) -> set[str]:
    """uv fills a virtualenv with hard links into its cache, so a write there would change both."""

    def files(folder: str, pattern: str) -> Iterator[tuple[str, tuple[int, int]]]:
        for path in glob.glob(f"{glob.escape(folder)}/{pattern}/*.dist-info/METADATA"):
            with suppress(OSError):
                if (facts := os.lstat(path)).st_nlink > 1:
                    yield path, (facts.st_dev, facts.st_ino)

    patterns = ("lib/*/site-packages", "*/site-packages")
    used = {file for root in installations for p in patterns for _, file in files(root, p)}
    places = ("archive-v*/*", "uv/archive-v*/*") if used else ()
    linked = (path for place in places for path, file in files(cache, place) if file in used)
    return {
        os.path.dirname(os.path.dirname(path)) for path in linked if os.path.realpath(path) == path
    }


@functools.lru_cache(maxsize=256)
def _led_to_by(folder: str, real: str, _changed: int, own: Own) -> frozenset[str]:
    if not own.may_show(real):
        return frozenset()
    search = _Search(own)
    is_system = search.is_system(real)
    search.found.add(folder)
    search.programs_folder(real)
    for entry in list(os.scandir(real)):
        if entry.is_symlink() or not is_system:
            search.program(entry.path)
    # The rest would be resolved again before each command, and add nothing to the folder.
    within = (path for path in search.found if os.path.dirname(path) == real)
    return frozenset(search.found - {path for path in within if not os.path.islink(path)})


@functools.cache
def _our_code() -> set[str]:
    """pytest loads Onceproof's plugin, which an editable install keeps outside the virtualenv."""
    packages = (path.parent for path in _PACKAGE.glob("*/__init__.py"))
    return set(map(str, (*_PACKAGE.glob("*.py"), *packages)))


class _Search:
    def __init__(self, own: Own) -> None:
        self.found: set[str] = set()
        self._own = own
        self._seen: set[str] = set()

    def is_system(self, path: str) -> bool:
        """An app in /usr/src is covered, so its virtualenv has to be found like any other."""
        return bool(holder(path, SYSTEM)) and not holder(path, self._own.private)

    def program(self, path: str) -> None:
        if not self._is_new(path):
            return
        real, links = follow(path)
        if all(map(self.is_system, (real, *links))) or not os.path.isfile(real):
            return
        self.found.add(path)
        # A virtualenv's Python is known by where its link stands, and its library by where it ends.
        for each in (real, *(link for link in links if os.path.isfile(link))):
            folder = os.path.dirname(each)
            if modules := re.match(r".*?/node_modules(?=/)", each):
                self.found.add(modules[0])
            elif os.path.basename(folder) in ("bin", "sbin", "shims"):
                self.programs_folder(folder)
            elif each != path and os.path.islink(path) and _is_unpacked(folder, self._own):
                self.found.add(folder)
        for interpreter in _interpreters(real):
            self.program(interpreter)

    def programs_folder(self, folder: str) -> None:
        root, name = os.path.split(folder)
        if self.is_system(folder) or not self._is_new(folder):
            self._virtualenv(root)
        elif name in ("bin", "sbin", "shims", "condabin"):
            self.found.add(folder)
            self.installation(root)
            if os.path.exists(f"{folder}/rustup"):
                self.found.add(os.path.expanduser("~/.rustup"))
        elif os.path.basename(root) == "node_modules":
            self.found.add(root)

    def installation(self, root: str) -> None:
        is_ours = not self._own.may_show(os.path.realpath(root))
        is_general = os.path.basename(root) == ".local"
        if not (is_ours or is_general) and any(os.path.exists(f"{root}/{m}") for m in _MARKS):
            self.found.add(root)
        elif not is_ours or os.path.exists(f"{root}/pyvenv.cfg"):
            parts = (f"{root}/{part}" for part in _PARTS if not (is_general and part == "share"))
            self.found.update(filter(os.path.exists, parts))
        self._virtualenv(root)

    def _virtualenv(self, root: str) -> None:
        settings = f"{root}/pyvenv.cfg"
        if self._is_new(settings):
            with suppress(OSError):
                text = os.fsdecode(Path(settings).read_bytes())
                for home in re.findall(r"(?m)^home\s*=\s*(/.*?)\s*$", text):
                    self.found.add(home)
                    self.programs_folder(os.path.realpath(home))

    def _is_new(self, path: str) -> bool:
        is_new = path not in self._seen
        self._seen.add(path)
        return is_new


def _is_unpacked(folder: str, own: Own) -> bool:
    """Whether a folder that a link leads into is an application's, not one of a person's."""
    home = holder(folder, own.homes)
    if home is None:
        return folder.startswith("/opt/")
    return re.match(r"/\.local/(share|lib|opt)/[^/]+", folder.removeprefix(home)) is not None


def _interpreters(script: str) -> Iterator[str]:
    with suppress(OSError), open(script, "rb") as file:
        start = os.fsdecode(file.read(1024))
        if start.startswith("#!"):
            yield from re.findall(r"\A#!\s*(/\S+)", start)
            # As pip and uv write it when the path is long or has a space, and as wrappers do.
            for words in re.findall(
                r"""(?m)^(?:'''exec'|exec) (["'])(/.*?)\1|^\S*exec'? (/\S+)""", start
            ):
                yield words[1] or words[2]
