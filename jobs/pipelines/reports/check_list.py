"""Reads a report of the form {"checks": [{"name", "passed", "detail"}]}."""

import json
from collections.abc import Iterable, Iterator

from ..evidence import Outcome, Result
from .errors import BadReport, NotAReport
from .naming import bounded_detail, bounded_id

# Parsed JSON takes up to 30 times the room of its text, so its values are counted first.
MOST_VALUES = 2_000_000


def read_check_list(blocks: Iterable[bytes]) -> Iterator[Result]:
    document = _parse(blocks)
    if not isinstance(document, dict) or "checks" not in document:
        raise NotAReport('is JSON, but not of the form {"checks": [...]}')
    if not isinstance(document["checks"], list):
        raise BadReport('has a "checks" that is not a list')
    for number, check in enumerate(document["checks"], start=1):
        name = check.get("name") if isinstance(check, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise BadReport(f'has no "name" for check {number}')
        passed = check.get("passed")
        if not isinstance(passed, bool):
            raise BadReport(f'has a "passed" that is neither true nor false for check {number}')
        detail = check.get("detail")
        yield Result(
            bounded_id(name.strip()),
            Outcome.PASSED if passed else Outcome.FAILED,
            "" if detail is None else bounded_detail(str(detail)),
        )


def _parse(blocks: Iterable[bytes]) -> object:
    kept, values = [], 0
    for block in blocks:
        values += sum(map(block.count, b",[{"))
        if values > MOST_VALUES:
            raise BadReport(f"holds more than {MOST_VALUES:,} JSON values")
        kept.append(block)
    try:
        return json.loads(b"".join(kept), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise BadReport("is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise BadReport(
            f"is not valid {error.encoding.upper()} at byte {error.start:,}; "
            "have the verifier write it as UTF-8"
        ) from None
    except ValueError as error:
        raise BadReport(f"is cut short or is not valid JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise BadReport("gives one JSON key twice, so its meaning is unclear")
    return members
