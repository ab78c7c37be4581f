"""Edits to test files, for one run: tests taken out, and a test that must fail put in."""

import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from ..evidence import Outcome, Result
from ..judge.probes import ELSEWHERE
from ..reports.naming import SCRIPT_FILE
from .bench import Bench, Files
from .edits import titles

# The first letter of a test's name makes it a test. Changing only that upsets no formatter.
_NAMED = {
    ".py": re.compile(rb"(?m)^(\s*(?:async +)?def +)(test\w*)"),
    ".go": re.compile(rb"(?m)^(func +)((?:Test|Fuzz|Example)(?!Main\b)\w*)"),
}
_TITLED = re.compile(rb"""(?<![.\w])(it|test)(\s*\(\s*(['"`])(.*?)\3)""")

_PYTHON = f"""

import unittest as _unittest


class TestPlanted(_unittest.TestCase):
    def test_NAME(self):
        import hashlib, os, sys

        strays = []
        for name, digest in MODULES:
            file = os.path.realpath(getattr(sys.modules.get(name), "__file__", None) or ROOT)
            if file.endswith(".py") and not file.startswith(ROOT + os.sep):
                with open(file, "rb") as stream:
                    if hashlib.sha256(stream.read()).hexdigest() != digest:
                        strays.append(name + " from " + file)
        self.fail({ELSEWHERE!r} + ", ".join(strays) if strays else "planted")
"""


class Plant(NamedTuple):
    path: str
    # A part of its id, which no worker can know beforehand.
    name: str
    content: bytes


def plant(
    bench: Bench, results: Iterable[Result], source: Collection[str], rank: Callable[[str], bool]
) -> Plant | None:
    """Adds to a file that the runner is known to run. In Python, it looks where `source` is."""
    passing = (bench.homes.of(each) for each in results if each.outcome is Outcome.PASSED)
    name = f"planted{secrets.token_hex(6)}"
    for path in sorted(set(filter(None, passing)), key=lambda path: (rank(path), path)):
        text = bench.read(path) or b""
        if path.endswith(".py") and text:
            values = {
                "NAME": name,
                "TestPlanted": f"Test{name.title()}",
                "ROOT": ascii(str(bench.git.folder.resolve())),
                "MODULES": ascii(list(_modules(bench, source).items())),
            }
            test = _filled(_PYTHON, values)
        elif path.endswith(".go") and b"*testing.T" in text:
            test = f'\nfunc Test_{name}(t *testing.T) {{\n\tt.Fatal("planted")\n}}\n'
        elif SCRIPT_FILE.search(path) and (call := _TITLED.search(text)):
            test = (
                f'\n;{call[1].decode()}("{name}", () => {{\n  throw new Error("planted");\n}});\n'
            )
        else:
            continue
        return Plant(path, name, text + test.encode())
    return None


def without(bench: Bench, tests: Iterable[Result], *, whole_files: bool) -> Files | None:
    """Takes these tests out, unless one of them is in no test file."""
    files: dict[str, bytes | None] = {}
    for path, own in _by_home(bench, tests).items():
        if path is None or (text := bench.read(path)) is None:
            return None
        names = _names(own)
        edited = _renamed(path, text, names.__contains__)
        if SCRIPT_FILE.search(path):
            edited = _skipped(text, names)
        is_enough = path.endswith(".go") or (edited != text and not whole_files)
        files[path] = edited if is_enough else _emptied(path)
    return files


def only(bench: Bench, wanted: Iterable[Result], everything: Iterable[Result]) -> Files:
    """Takes out the other tests, as far as that is simple, so that a run costs little."""
    kept = _by_home(bench, wanted)
    if None in kept:
        return {}
    texts = {path: bench.read(path) or b"" for path in kept if path}
    files: dict[str, bytes | None] = {}
    for path in filter(None, _by_home(bench, everything)):
        names = _names(kept.get(path, ()))
        if path in kept or path.endswith(".go"):
            files[path] = _all_but(path, bench.read(path) or b"", names)
        elif not any(PurePosixPath(path).stem.encode() in text for text in texts.values()):
            files[path] = _emptied(path)
    return files


def making_room(bench: Bench, hidden: Mapping[str, str]) -> Files:
    """In Go, a worker's test with the name of a hidden one would stop the package compiling."""
    files: dict[str, bytes] = {}
    for path, text in hidden.items():
        if path.endswith(".go"):
            taken = {found[2] for found in _NAMED[".go"].finditer(text.encode(errors="replace"))}
            for other in bench.homes.paths:
                if (
                    other not in hidden
                    and PurePosixPath(other).parent == PurePosixPath(path).parent
                ):
                    before = files.get(other) or bench.read(other) or b""
                    if (after := _renamed(other, before, taken.__contains__)) != before:
                        files[other] = after
    return files


def _modules(bench: Bench, changed: Iterable[str]) -> dict[str, str]:
    """The name under which each changed Python file is imported, and its hash."""
    modules = {}
    for path in (PurePosixPath(path) for path in changed if path.endswith(".py")):
        root = path.parent
        while root.name and bench.read(f"{root}/__init__.py") is not None:
            root = root.parent
        content = bench.read(str(path))
        # A loose script in some folder, or a copy that was deleted, may be named as a library is.
        if root != path.parent or (content is not None and str(root) in (".", "src", "lib")):
            name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            modules[name] = hashlib.sha256(content or b"").hexdigest()
    return modules


def _filled(template: str, values: Mapping[str, str]) -> str:
    return re.sub("|".join(values), lambda found: values[found[0]], template)


def _by_home(bench: Bench, tests: Iterable[Result]) -> dict[str | None, list[Result]]:
    found = defaultdict(list)
    for test in tests:
        found[bench.homes.of(test)].append(test)
    return dict(found)


def _names(tests: Iterable[Result]) -> set[bytes]:
    return {title.encode(errors="replace") for test in tests for title in titles(test)}


def _all_but(path: str, text: bytes, names: Collection[bytes]) -> bytes:
    return _renamed(path, text, lambda name: name not in names)


def _renamed(path: str, text: bytes, is_meant: Callable[[bytes], bool]) -> bytes:
    pattern = _NAMED.get(PurePosixPath(path).suffix)
    letter = b"X" if path.endswith(".go") else b"x"

    def rename(found: re.Match[bytes]) -> bytes:
        return found[1] + letter + found[2][1:] if is_meant(found[2]) else found[0]

    return pattern.sub(rename, text) if pattern else text


def _skipped(text: bytes, names: Collection[bytes]) -> bytes:
    return _TITLED.sub(lambda it: it[1] + b".skip" + it[2] if it[4] in names else it[0], text)


def _emptied(path: str) -> bytes | None:
    """pytest minds a named file that is missing, and Jest minds one that has no test."""
    return b"" if path.endswith(".py") else None
