"""Which of a change's files belong to the tests, and which to the source."""

import configparser
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec

from ....config.pipeline_file import CommandPipeline, ProofKind
from ..checkouts.git import Entry, Git
from ..evidence import Change
from ..reports.naming import SOURCE_FILE
from .edits import has_tests

_TEST_NAMES = (
    *("test_*.py", "*_test.*", "tests.py", "*.test.*", "*.spec.*", "*_spec.rb", "/test.*js"),
    *("*.test-d.ts", "*.tst.ts"),
)
USUAL_TESTS = (
    *("tests/", "test/", "__tests__/", "/spec/", "/testing/", "/e2e/", "*.Tests/"),
    *_TEST_NAMES,
)
# What tests lean on. As source, a loosened helper would make a failing test its own witness.
_SUPPORT = (
    *("fixtures/", "__fixtures__/", "testdata/", "__mocks__/", "__snapshots__/", "*.snap"),
    *("*.golden", "*.ambr", "*.approved.*"),
    *(
        f"{first}{joint}{second}{ending}"
        for first in ("test", "testing")
        for joint in ("", "_", "-")
        for second in ("[uU]til", "[hH]elper", "[sS]upport", "[fF]ixture", "[dD]ata")
        for ending in ("/", "s/", ".*", "s.*")
    ),
)
# Files that set a runner up, or that it would load in place of itself.
_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("noxfile.py", "/pytest.py", "/pytest/", "/_pytest/", "sitecustomize.py", "usercustomize.py"),
    *("/src/pytest.py", "/src/pytest/", "/src/_pytest/", "*.dist-info/", "*.egg-info/"),
    *("jest.config.*", "jest.setup.*", "setupTests.*", "vitest.config.*", "vitest.setup.*"),
    *(".mocharc*", "karma.conf.*", "playwright.config.*", "ava.config.*"),
    *("phpunit.xml*", ".rspec", "nextest.toml", "*.runsettings"),
)
_INTERPRETER = re.compile(r"(?:ba|da|z)?sh|python[\d.]*|node|ruby|perl|php")
_OUTCOME_HOOKS = "runtest_(?:makereport|logreport|protocol|call)|pyfunc_call|runtestloop"
# Honest suites use these, so they are refused only where no recheck would show their abuse.
_SELECTION_HOOKS = "collection_modifyitems|itemcollected|runtest_setup"


class Layout:
    """A pipeline's `tests` replaces the usual places, but not helpers or the runner's set-up.

    As source, those could turn a failure on the base into a pass, and so forge a witness.
    """

    def __init__(self, git: Git, spec: CommandPipeline) -> None:
        self._git = git
        tests = USUAL_TESTS if spec.tests is None else spec.tests
        steering = [*_RUNNER_FILES, *_scripts(spec.verifier)]
        self._tests = GitIgnoreSpec.from_lines([*steering, *_SUPPORT, *tests])
        self._steering = GitIgnoreSpec.from_lines([*steering, *_RUNNER_SETTINGS])
        self._support = GitIgnoreSpec.from_lines(_SUPPORT)
        self._names = GitIgnoreSpec.from_lines(_TEST_NAMES)
        has_recheck = spec.proof is not ProofKind.CHECKS
        hooks = _OUTCOME_HOOKS if has_recheck else f"{_OUTCOME_HOOKS}|{_SELECTION_HOOKS}"
        self._hooks = re.compile(rf"\bpytest_(?:{hooks})\b")
        self._protected = GitIgnoreSpec.from_lines(spec.protect)

    def change(self, entry: Entry) -> Change:
        role = self.role(entry)
        return Change(
            entry.path,
            entry.status,
            is_test=role != "source",
            is_protected=self._protected.match_file(entry.path),
            rewrites_outcomes=self._rewrites_outcomes(entry),
            role=role,
        )

    def role(self, entry: Entry) -> str:
        if not self.is_test(entry):
            return "source"
        if self._steering.match_file(entry.path):
            return "runner set-up"
        if self._support.match_file(entry.path) or not SOURCE_FILE.search(entry.path):
            return "test support"
        text = self._git.text_of(entry.old_blob if entry.status == "D" else entry.new_blob)
        return "test" if self.is_named_as_test(entry.path) or has_tests(text) else "test support"

    def is_test_path(self, path: str) -> bool:
        return self._tests.match_file(path)

    def is_named_as_test(self, path: str) -> bool:
        return bool(SOURCE_FILE.search(path)) and self._names.match_file(path)

    def is_test(self, entry: Entry) -> bool:
        if self.is_test_path(entry.path):
            return True
        # These hold the runner's settings beside the source's, such as its dependencies.
        read = _RUNNER_SETTINGS.get(PurePosixPath(entry.path).name)
        if read is None:
            return False
        try:
            return read(self._git.text_of(entry.old_blob)) != read(
                self._git.text_of(entry.new_blob)
            )
        except (ValueError, AttributeError, RecursionError, configparser.Error):
            return True

    def _rewrites_outcomes(self, entry: Entry) -> bool:
        """Whether a conftest.py gains a hook through which pytest lets it change results."""
        if PurePosixPath(entry.path).name != "conftest.py":
            return False
        old, new = (
            set(self._hooks.findall(self._git.text_of(blob)))
            for blob in (entry.old_blob, entry.new_blob)
        )
        return bool(new - old)


def _scripts(verifier: Sequence[str]) -> Iterator[str]:
    """Patterns for the repository's own scripts that the verifier's command runs."""
    words = re.findall(r"[\w./-]+", " ".join(verifier))
    for before, word in zip(["sh", *words], words, strict=False):
        if word == "make":
            yield "/Makefile"
        is_run = _INTERPRETER.fullmatch(PurePosixPath(before).name) and "." in word
        if is_run or word.endswith(".sh") or (word.startswith("./") and before in ("sh", "-c")):
            yield "/" + word.removeprefix("./")


def _of_pyproject(text: str) -> object:
    document = tomllib.loads(text)
    plugins = document.get("project", {}).get("entry-points", {}).get("pytest11")
    return plugins, [document.get("tool", {}).get(tool) for tool in ("pytest", "tox")]


def _of_setup_cfg(text: str) -> object:
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(text)
    return {name: dict(parser[name]) for name in parser.sections() if "pytest" in name}


def _of_package_json(text: str) -> object:
    document = json.loads(text or "{}")
    scripts = {name: line for name, line in document.get("scripts", {}).items() if "test" in name}
    return scripts, [document.get(runner) for runner in ("jest", "jest-junit", "mocha", "ava")]


_RUNNER_SETTINGS: dict[str, Callable[[str], object]] = {
    "pyproject.toml": _of_pyproject,
    "setup.cfg": _of_setup_cfg,
    "package.json": _of_package_json,
}
