"""Gives each test in a JUnit report an id that is the same in every checkout."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...base.escaping import as_printed
from ..evidence import FAILURES, Outcome, Result

LONGEST_ID = 1000
LONGEST_DETAIL = 2000

SOURCE_FILE = re.compile(r"\.(?:py|[cm]?[jt]sx?|rb|php|go|rs|java|kt|cs|exs?)$")
SCRIPT_FILE = re.compile(r"\.[cm]?[jt]sx?$")
# jest-junit writes a hook's failure as a test of this name, which passed.
_FAILED_HOOK = "Test execution failure: could be caused by test hooks"
_GO_PROGRESS = re.compile(r"(?m)^ *(?:=== (?:RUN|PAUSE|CONT|NAME) |--- PASS: ).*\n")
# Node's own runner calls every test's class "test".
_NO_CLASS = ("", "test")


@dataclass
class Case:
    """A `testcase` element, as far as it has been read."""

    attributes: Mapping[str, str]
    outcome: Outcome
    detail: str = ""
    is_todo: bool = False


class Namer:
    def __init__(self, root: Path | None) -> None:
        self._root = root
        folders = {str(root), str(root.resolve())} if root else set()
        self._prefixes = sorted((f"{folder}/" for folder in folders), key=len, reverse=True)
        self._modules: dict[str, tuple[str, str]] = {}
        self._seen: Counter[str] = Counter()

    def result(self, case: Case, suites: Sequence[Mapping[str, str]]) -> Result:
        name = self._relative(case.attributes.get("name", ""))
        group = self._relative(case.attributes.get("classname", ""))
        suite = suites[-1] if suites else {}
        detail = bounded_detail(_GO_PROGRESS.sub("", case.detail))
        if case.is_todo:
            case.outcome = Outcome.SKIPPED
        elif name.lstrip().startswith(_FAILED_HOOK):
            case.outcome = Outcome.ERROR

        if case.outcome in FAILURES and (place := self._unloaded(group, name, detail, suite)):
            place = bounded_id(self._module(self._relative(place))[0] or self._relative(place))
            return Result(place, case.outcome, detail, place, load_failure=True)

        file = self._relative(case.attributes.get("file") or suite.get("file", ""))
        is_nodes = group == "test"
        if group in _NO_CLASS and not SCRIPT_FILE.search(file):
            group = self._relative("::".join(each.get("name", "")[:200] for each in suites))
        if not SCRIPT_FILE.search(file):
            module, group = self._module(group)
            file = module or file
        if not file and SOURCE_FILE.search(suite.get("name", "")[-8:]):
            file = self._relative(suite["name"])
        test = f"{group}::{name}" if group else name
        if SCRIPT_FILE.search(file):
            # Titles are free text, so only its file tells a test from its namesakes.
            parts = dict.fromkeys(part.strip() for part in (file, group, name))
            test = self._numbered("::".join(filter(None, parts)))
        elif is_nodes:
            test = self._numbered(test)
        return Result(bounded_id(test), case.outcome, detail, bounded_id(file or group))

    def _numbered(self, test: str) -> str:
        """JavaScript lets two tests have one title, and one's failure must not hide the other's."""
        self._seen[test] += 1
        return test if self._seen[test] == 1 else f"{test}[{self._seen[test]}]"

    def _unloaded(self, group: str, name: str, detail: str, suite: Mapping[str, str]) -> str | None:
        """The file, module or package that failed to load, if this is how a runner says so."""
        if detail == "collection failure":  # pytest
            return f"{group}.{name}" if group else name
        if group.endswith("loader._FailedTest"):  # unittest
            return name
        if group.startswith("Test suite failed to run"):  # Jest
            return name.removeprefix("Test suite failed to run").strip()
        if group in (name, *_NO_CLASS) and self._is_source_file(name):  # Vitest, Node
            return name
        if name in ("[build failed]", "[setup failed]"):  # go-junit-report
            return group
        if name == "TestMain" and re.search(r"\[(?:build|setup) failed]", detail):  # gotestsum
            return suite.get("name")
        return None

    def _is_source_file(self, name: str) -> bool:
        """A test's title may end in a file's name too."""
        return bool(SOURCE_FILE.search(name[-8:])) and (" " not in name or self._exists(name))

    def _exists(self, file: str) -> bool:
        return os.path.isfile(f"{self._root}/{file}")  # noqa: PTH113 - it never raises

    def _relative(self, text: str) -> str:
        for prefix in self._prefixes:
            text = text.replace(prefix, "")
        return text.removeprefix("./")

    def _module(self, group: str) -> tuple[str, str]:
        """Turns pytest's `tests.test_a.TestB` back into its file and `tests/test_a.py::TestB`."""
        if self._root is None or len(group) > LONGEST_ID:
            return "", group
        if group not in self._modules:
            self._modules[group] = "", group
            parts = group.split(".")
            for length in range(min(len(parts), 20), 0, -1):
                file = "/".join(parts[:length]) + ".py"
                if self._exists(file):
                    self._modules[group] = file, "::".join([file, *parts[length:]])
                    break
        return self._modules[group]


def bounded_id(text: str) -> str:
    if len(text) <= LONGEST_ID:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"{_whole_words(text, LONGEST_ID - 20)}…{digest}"


def bounded_detail(text: str) -> str:
    text = as_printed(text).strip()
    return text if len(text) <= LONGEST_DETAIL else f"{_whole_words(text, LONGEST_DETAIL)}…"


def _whole_words(text: str, limit: int) -> str:
    """Cuts at a space, since half of a secret would no longer be recognised as one."""
    return text[:limit].rpartition(" ")[0] or text[: limit // 10].rpartition("[")[0]
