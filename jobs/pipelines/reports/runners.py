"""Makes the runners in the docs report what their usual JUnit output leaves out."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..evidence import Outcome, Result

# jest-junit writes a `test.todo` exactly as it writes a test that passed.
_JEST_PROPERTIES = 'module.exports = (test) => ({ "onceproof-status": test.status });\n'
# Node's own reporter names no file, and drops the outcome of a test that has subtests.
_NODE_REPORTER = r"""
const quoted = (text) => `"${String(text).replace(/[&<"\n]/g, (sign) => `&#${sign.charCodeAt(0)};`)}"`;
export default async function* (events) {
  const open = [];
  yield "<testsuites>\n";
  for await (const { type, data } of events) {
    if (type === "test:start") open.splice(data.nesting, Infinity, data);
    if (type !== "test:pass" && type !== "test:fail") continue;
    const error = data.details?.error;
    const idle = [data.skip, data.todo].some((mark) => mark !== undefined && mark !== false);
    const failed = type === "test:fail" && (data.todo === undefined || data.todo === false);
    const byItself = failed && error?.failureType !== "subtestsFailed";
    if (data.details?.type === "suite" && !byItself) continue;
    const path = [...open.slice(0, data.nesting), data];
    const file = (path[0].file ?? "").replace(/^file:\/\/(.*)/, (_, rest) => decodeURI(rest));
    const group = path.slice(0, -1).map((parent) => parent.name).join("::");
    const inner = failed ? `<failure message=${quoted(error?.message)}/>` : idle ? "<skipped/>" : "";
    yield `<testcase classname=${quoted(group)} name=${quoted(data.name)} file=${quoted(file)}>`;
    yield `${inner}</testcase>\n`;
  }
  yield "</testsuites>\n";
}
"""  # noqa: E501
_NODE_JUNIT = re.compile(r"(--test-reporter[= ])junit\b")
_UNBUILT = re.compile(r"\bFAIL\s+(\S+) \[(?:build|setup) failed\]")


class Invocation(NamedTuple):
    words: list[str]
    env: dict[str, str]
    # The files that those name.
    files: list[Path]


def invocation(verifier: Sequence[str], folder: Path) -> Invocation:
    """The verifier's command, with what it needs written into `folder`."""
    jest, node = folder / "jest-properties.cjs", folder / "node-reporter.mjs"
    jest.write_text(_JEST_PROPERTIES)
    node.write_text(_NODE_REPORTER)
    words = [
        node.as_uri()
        if (before, word) == ("--test-reporter", "junit")
        else _NODE_JUNIT.sub(lambda found: found[1] + node.as_uri(), word)
        for before, word in zip(["", *verifier], verifier, strict=False)
    ]
    env = {
        "JEST_JUNIT_ADD_FILE_ATTRIBUTE": "true",
        "JEST_JUNIT_REPORT_TEST_SUITE_ERRORS": "true",
        "JEST_JUNIT_TEST_CASE_PROPERTIES_DIR": str(folder),
        "JEST_JUNIT_TEST_CASE_PROPERTIES_JSON_FILE": jest.name,
        # Go would answer a second run from its cache.
        "GOFLAGS": "-count=1",
    }
    return Invocation(words, env, [jest, node])


def unbuilt_packages(output: str, reported: Iterable[Result]) -> list[Result]:
    """With an older Go, a package that does not compile is in the output, not the report."""
    places = {result.place for result in reported}
    return [
        Result(package, Outcome.ERROR, "build failed", package, load_failure=True)
        for package in dict.fromkeys(_UNBUILT.findall(output))
        if package not in places
    ]
