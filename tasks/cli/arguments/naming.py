"""From what a person typed to the one thing that it names. Nothing is ever guessed."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ....jobs.admin.holds import guarded_name
from ....jobs.base.phrases import listed
from ....jobs.errors import NotFound, SetupError
from ....models.admin.key_index import PROVIDER_KEY
from ....models.admin.search import Criteria
from ..output.failures import Refusal
from ..target import Target

if TYPE_CHECKING:
    from ....jobs.snapshots import Operation

_CANDIDATES = 6
_SEARCHED = 200
_CELERY_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def operation_named(target: Target, name: str) -> "Operation":
    """By its key, its provider key, or its first call's Celery id. Never by a part of one."""
    runtime = target.runtime
    found = runtime.operations.get(name)
    if found is None and _CELERY_ID.fullmatch(name):
        keys = runtime.overview.keys_of_task_id(name)
        found = runtime.operations.get(_only(name, keys, "operation")) if keys else None
    if found is None and (it := with_provider_key(target, name)):
        found = runtime.operations.get(it.key)
    if found is None:
        like = runtime.overview.search(name, _page(target, _CANDIDATES))
        raise _missing("operation", name, [each.key for each in like])
    return found


def with_provider_key(target: Target, name: str) -> "Operation | None":
    """Only its present one: what a provider says of an earlier one settles nothing."""
    found = target.runtime.overview.find_all(Criteria(text=name))
    is_one = PROVIDER_KEY.fullmatch(name)
    return next((it for it in found if it.idempotency_key == name), None) if is_one else None


def task_named(target: Target, name: str, also: Iterable[str] = ()) -> str:
    """By its full name, or by the end of it: `charge` for `shop.tasks.charge`."""
    known = sorted({*target.runtime.overview.task_names(), *also})
    endings = [task for task in known if task.endswith(f".{name}")]
    return name if name in known or not endings else _only(name, endings, "task")


def guarded_task_named(target: Target, name: str) -> str:
    """One that exists, though it may never have been called."""
    with suppress(SetupError):  # a broken deploy is a reason to pause
        _ = target.tasks
    ours = target.runtime.task_names()
    return guarded_name(target.runtime.database, task_named(target, name, ours), ours)


def todo_named(target: Target, name: str) -> str:
    """The key of the todo with this key, or else with this title."""
    inspection = target.runtime.pipelines.inspection
    try:
        return inspection.summary(name).key
    except NotFound:
        like = inspection.summaries(search=name, limit=_SEARCHED)
    titled = [todo.key for todo in like if todo.title == name]
    if titled and (len(titled) > 1 or len(like) < _SEARCHED):
        return _only(name, titled, "todo")
    raise _missing("todo", name, [todo.key for todo in like])


def review_named(target: Target, name: str) -> str:
    overview = target.runtime.overview
    if overview.review_history(name):
        return name
    waiting = overview.reviews("open", _page(target, _SEARCHED))
    raise _missing("review", name, [each.key for each in waiting if name in each.key])


def _only(name: str, candidates: Sequence[str], kind: str) -> str:
    if len(candidates) > 1:
        raise Refusal(f"{name!r} names more than one {kind}: {listed(candidates)}. Give one.")
    return candidates[0]


def _missing(kind: str, name: str, like: Sequence[str]) -> NotFound:
    shown = ", ".join(like[: _CANDIDATES - 1]) + (", ..." if len(like) >= _CANDIDATES else "")
    hint = f" Give a whole key: {shown}" if like else ""
    return NotFound(f"No {kind} has the key {name!r}.{hint}")


def _page(target: Target, size: int) -> int:
    return min(size, target.runtime.settings.max_page)
