"""What `--json` prints. Scripts rely on these: a field may be added, and never changed."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from ....jobs.base.masking import masked
from ....jobs.base.redaction import redact, redact_prose
from ....jobs.reviews import subject_of

if TYPE_CHECKING:
    from ....jobs.admin.holds import Hold
    from ....jobs.admin.workflows import Entry
    from ....jobs.pipelines.values import Evidence, Run, Todo
    from ....jobs.snapshots import Attempt, Event, Group, Operation
    from ....models.reviews import ReviewRecord

Shape = dict[str, Any]


def plain(value: object) -> Any:
    """A user's value as JSON can hold it, without its secrets."""
    return _plain(masked(value))


def prose(text: str | None) -> Any:
    return text and redact_prose(text)


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(inner) for inner in value]
    if isinstance(value, datetime):
        return value.isoformat()
    if value is None or isinstance(value, int) or (type(value) is float and math.isfinite(value)):
        return value
    return redact(str(value))


def spelled(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


def time(at: datetime | None) -> str | None:
    return at.astimezone(UTC).isoformat(timespec="microseconds") if at else None


def operation(it: "Operation") -> Shape:
    return {
        **_pick(it, "key task task_id state attempt revision idempotency_key maybe_applied"),
        **_pick(it, "args kwargs result error", plain),
        **_pick(it, "created_at updated_at", time),
        "waits_for": it.waits_for,
    }


def why(it: "Operation") -> str:
    """What it waits for, and its error."""
    return " ".join(filter(None, [it.waits_for, redact(it.error or "")]))


def attempt(it: "Attempt") -> Shape:
    return {
        **_pick(it, "number is_reconcile worker ending traceback"),
        **_pick(it, "error", plain),
        **_pick(it, "started_at ended_at", time),
    }


def hold(it: "Hold") -> Shape:
    return {
        **_pick(it, "reason name waiting by failures rate"),
        "exact": it.is_exact,
        **_pick(it, "since until", time),
    }


def entry(it: "Entry") -> Shape:
    return {
        **_pick(it, "kind name status key undo_key"),
        **_pick(it, "error by data", plain),
        **_pick(it, "begun_at until signalled_at", time),
    }


def group(it: "Group") -> Shape:
    return {**_pick(it, "key counts total ended closed then_key"), **_pick(it, "created_at", time)}


def event(it: "Event") -> Shape:
    return {**_pick(it, "cursor type key"), "at": time(it.at), "data": plain(it.data)}


def review(it: "ReviewRecord") -> Shape:
    return {
        **_pick(it, "key version kind"),
        "state": "expired" if it.is_overdue else it.state,
        "subject": subject_of(it),
        **_pick(it, "decided_by reason", prose),
        **_pick(it, "opened_at expires_at decided_at", time),
    }


def todo(it: "Todo") -> Shape:
    return {
        **_pick(it, "key id pipeline state follow_up follows must_pass may_break"),
        **_pick(it, "hidden_tests after base proof rejudged_by waits_for landed_on"),
        **_pick(it, "title body", prose),
        "params": plain(it.params),
        **_pick(it, "created_at updated_at erased_at", time),
        "comments": [{"text": prose(each.text), "at": time(each.at)} for each in it.comments],
        "runs": [_run(each) for each in it.runs],
    }


def _run(it: "Run") -> Shape:
    lists = "reasons checked not_checked witnesses already_failing edited_tests"
    return {
        **_pick(it, "id number pipeline plan branch base_commit commit"),
        **_pick(it, "started_at ended_at", time),
        "verdict": it.verdict and _pick(it.verdict, f"passed {lists}"),
        "evidence": [_evidence(each) for each in it.evidence],
    }


def _evidence(it: "Evidence") -> Shape:
    return {
        **_pick(
            it, "step attempt exit_status verifier_exit_status problem summary output commit diff"
        ),
        **_pick(it, "started_at ended_at", time),
        "data": plain(it.data),
        "files": dict(it.files),
        "checks": [_pick(check, "name passed detail") for check in it.checks],
    }


def _pick(it: object, names: str, convert: Any = lambda value: value) -> Shape:
    return {name: convert(getattr(it, name)) for name in names.split()}
