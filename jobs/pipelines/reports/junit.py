"""Reads JUnit XML as a stream. Elements count; the totals in their headers are often wrong.

This uses expat directly because the JUnit libraries build the whole tree in memory.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from xml.parsers import expat

from ..evidence import FAILURES, SEVERITY, Outcome, Result
from .errors import BadReport, NotAReport
from .naming import LONGEST_DETAIL, Case, Namer

DEEPEST = 100
LARGEST_TAG = 8 * 1024 * 1024
# The parser keeps every distinct element and attribute name that it meets.
MOST_NAMES = 1000

# `flakyFailure` and `rerun` are absent: they tell of earlier tries at a test that then passed.
_ELEMENTS = {
    "skipped": Outcome.SKIPPED,
    "failure": Outcome.FAILED,
    "rerunFailure": Outcome.FAILED,
    "error": Outcome.ERROR,
    "rerunError": Outcome.ERROR,
}
_NOT_RUN = ("skipped", "skip", "disabled", "notrun", "ignored", "pending", "suppressed", "todo")
_STATUSES = {
    **dict.fromkeys(_NOT_RUN, Outcome.SKIPPED),
    **dict.fromkeys(("failed", "fail", "failure"), Outcome.FAILED),
    **dict.fromkeys(("error", "errored"), Outcome.ERROR),
}
# XML forbids these, but runners copy colour codes and the like into their reports.
_CONTROL = re.compile(
    rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|\xef\xbf[\xbe\xbf]"
    rb"|&#(?i:x0{0,4}(?:[0-8bcef]|1[0-9a-f])|0{0,4}(?:[0-8]|1[124-9]|2[0-9]|3[01]));"
)
_REPLACEMENT = "&#xFFFD;"

_FIX = "have the verifier write it as UTF-8, and declare that or no encoding"
_CAUSES = {
    expat.errors.XML_ERROR_UNKNOWN_ENCODING: "declares an encoding that cannot be read",
    expat.errors.XML_ERROR_INCORRECT_ENCODING: "is not in the encoding that it declares",
    expat.errors.XML_ERROR_INVALID_TOKEN: (
        "is not well-formed XML: it has a stray sign, or a byte that is not of its encoding"
    ),
}


def read_junit(first: bytes, rest: Iterable[bytes], namer: Namer) -> Iterator[Result]:
    document = _Document(namer)
    fed = 0
    for block in _legal(first, rest):
        document.feed(block)
        fed += len(block)
        # Twice the limit, since newer parsers wait for their buffer to double.
        if fed - document.parser.CurrentByteIndex > 2 * LARGEST_TAG:
            raise BadReport(f"has a single tag of more than {LARGEST_TAG:,} bytes")
        yield from document.take()
    try:
        document.parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise BadReport(f"is cut short ({error})") from None
    yield from document.take()


def _legal(first: bytes, rest: Iterable[bytes]) -> Iterator[bytes]:
    # In UTF-16 these bytes are halves of ordinary characters.
    if b"\0" in first[:4]:
        yield from chain([first], rest)
        return
    held = b""
    for block in chain([first.lstrip(b"\xef\xbb\xbf \t\r\n")], rest):
        data = held + block
        # A match may straddle two blocks.
        cut = max(data.rfind(b"&", -10), data.rfind(b"\xef", -2))
        data, held = (data, b"") if cut < 0 else (data[:cut], data[cut:])
        yield _CONTROL.sub(_REPLACEMENT.encode(), data)
    yield _CONTROL.sub(_REPLACEMENT.encode(), held)


class _Document:
    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        self._open: list[str] = []
        self._suites: list[dict[str, str]] = []
        self._cases: list[Case] = []
        self._names: set[str] = set()
        self._finished: list[Result] = []
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.StartDoctypeDeclHandler = self._doctype

    def feed(self, block: bytes) -> None:
        try:
            self.parser.Parse(block, False)
        # Python raises the other two for a codec that it cannot lend to expat.
        except (expat.ExpatError, LookupError, ValueError) as error:
            if cause := _CAUSES.get(expat.ErrorString(self.parser.ErrorCode)):
                raise BadReport(f"{cause} ({error}); {_FIX}") from None
            if isinstance(error, expat.ExpatError):
                raise BadReport(f"is not well-formed XML ({error})") from None
            raise

    def take(self) -> list[Result]:
        finished, self._finished = self._finished, []
        return finished

    def _doctype(self, name: str, system: str | None, public: str | None, inline: bool) -> None:
        if inline:
            raise BadReport("has a DOCTYPE with entity definitions, which no report needs")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._names.update(attributes, (tag,))
        if len(self._open) >= DEEPEST:
            raise BadReport(f"is nested more than {DEEPEST} levels deep")
        if len(self._names) > MOST_NAMES:
            raise BadReport(f"uses more than {MOST_NAMES:,} element and attribute names")
        tag = tag.rpartition(":")[2]
        if not self._open and tag not in ("testsuites", "testsuite"):
            raise NotAReport(f"is XML, but not JUnit: its root is <{tag[:40]}>")

        if tag == "testsuite":
            self._suites.append(attributes)
        elif tag == "testcase":
            self._cases.append(Case(attributes, _declared_outcome(attributes)))
        elif tag in _ELEMENTS:
            self._note(_ELEMENTS[tag], attributes)
        elif tag == "property" and self._cases and attributes.get("name") == "onceproof-status":
            case = self._cases[-1]
            said = _STATUSES.get(attributes.get("value", ""), case.outcome)
            case.outcome = max(case.outcome, said, key=SEVERITY.__getitem__)
        self._open.append(tag)

    def _note(self, outcome: Outcome, attributes: dict[str, str]) -> None:
        parent, message = self._open[-1], attributes.get("message", "")
        if parent == "testcase":
            case = self._cases[-1]
            # Node runs a test that is marked `todo`, and its failure does not count.
            case.is_todo |= outcome is Outcome.SKIPPED and attributes.get("type") == "todo"
            # gotestsum says no more than this, and has the cause in the element's text.
            message = "" if message == "Failed" else message
            if SEVERITY[outcome] >= SEVERITY[case.outcome]:
                case.outcome, case.detail = outcome, case.detail or message
            if not case.detail:
                self.parser.CharacterDataHandler = self._text
        elif parent in ("testsuite", "testsuites") and outcome in FAILURES:
            case = Case({"name": "(the suite itself)"}, outcome, message)
            self._finished.append(self._namer.result(case, self._suites))

    def _text(self, text: str) -> None:
        case = self._cases[-1]
        case.detail += text.replace(_REPLACEMENT, "\ufffd")  # CDATA leaves a reference as it is
        if len(case.detail) > LONGEST_DETAIL:
            self.parser.CharacterDataHandler = None

    def _end(self, _: str) -> None:
        tag = self._open.pop()
        self.parser.CharacterDataHandler = None
        if tag == "testsuite":
            self._suites.pop()
        elif tag == "testcase":
            self._finished.append(self._namer.result(self._cases.pop(), self._suites))


def _declared_outcome(attributes: dict[str, str]) -> Outcome:
    for name in ("status", "result"):
        if outcome := _STATUSES.get(attributes.get(name, "").lower()):
            return outcome
    for name in ("disabled", "skipped", "ignored"):
        if attributes.get(name, "").lower() in ("true", "1"):
            return Outcome.SKIPPED
    return Outcome.PASSED
