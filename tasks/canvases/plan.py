"""Lets Celery send a canvas, and keeps back all that it would have done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from celery.result import ResultSet

from ...jobs.base.text import describe
from ...jobs.errors import OutboxUnavailable
from ...jobs.joins import members
from ...models import joins
from ...models.postgres.statement import Executor
from ..patches.backend_hooks import around
from ..patches.canvas import header_being_sent
from ..sending.sender import Send, Sender
from .places import place_of


class NewJoin(NamedTuple):
    id: str
    kind: str
    size: int
    payload: str


# Takes a frozen header, the ids of its results as nested lists, and the body.
# None leaves the chord to Celery.
Adopt = Callable[[Any, Any, Any], NewJoin | None]


@dataclass(eq=False)
class Plan:
    sender: Sender
    adopt: Adopt
    sends: list[Send] = field(default_factory=list)
    joins: list[NewJoin] = field(default_factory=list)
    # What Celery's own chords need of the result backend before their members run.
    backend_calls: list[Callable[[], Any]] = field(default_factory=list)
    subscriptions: list[Callable[[], Any]] = field(default_factory=list)
    celerys_chords: set[str] = field(default_factory=set)

    @contextmanager
    def expanding(self, backend: Any) -> Iterator[None]:
        """If the block raises, nothing of it stays in the plan."""
        for method, hook in _HOOKS.items():
            around(backend, method, hook)
        lists: tuple[list[Any], ...] = self.joins, self.backend_calls, self.subscriptions
        sizes = [len(each) for each in lists]
        reset = current.set(self)
        try:
            with self.sender.collecting() as sends:
                yield
        except BaseException:
            for each, size in zip(lists, sizes, strict=True):
                del each[size:]
            raise
        finally:
            current.reset(reset)
        self.sends += sends

    def prepare_backend(self) -> None:
        """Before the commit. If that never comes, the backend has a chord without members."""
        calls, self.backend_calls = self.backend_calls, []
        reset = _is_preparing.set(True)
        try:
            with self.sender.collecting() as sends:  # some backends have a task watch the chord
                for call in calls:
                    _despite_a_repeat(call)
        finally:
            _is_preparing.reset(reset)
        self.sends += sends

    def commit(self, executor: Executor) -> None:
        if not self.sends and not self.joins:
            return
        with executor.atomic() as transaction:
            repeated = set()
            for join in self.joins:
                if joins.open_join(transaction, join.id, join.kind, join.payload):
                    joins.close(transaction, join.id, join.size)
                else:
                    repeated.add(join.id)
            self.sender.commit(transaction, self.sends)
            by_join: dict[str, list[tuple[str, int]]] = {}
            for send in self.sends:
                place, recorded = place_of(send.options.get("chord")), send.recorded
                # One that conflicts fails its chord when it is answered.
                if place and place.join_id not in repeated and recorded and not recorded.conflicts:
                    by_join.setdefault(place.join_id, []).append((recorded.key, place.number))
            for join_id, added in by_join.items():
                members.add(transaction, join_id, added)

    def announce(self) -> None:
        self.sender.announce(self.sends)

    def tell_tracers(self) -> None:
        """In place of `announce`, where whoever commits does not come back here."""
        for send in self.sends:
            if notice := send.composed.notice:
                notice.after_publish()


current: ContextVar[Plan | None] = ContextVar("onceproof_plan", default=None)
_is_preparing: ContextVar[bool] = ContextVar("onceproof_preparing", default=False)


def _despite_a_repeat(call: Callable[[], Any]) -> None:
    try:
        call()
    except NotImplementedError:
        raise
    except Exception as error:  # each backend has its own
        if type(error).__name__ != "IntegrityError":  # a database's, which has this chord already
            raise OutboxUnavailable(
                "Nothing was sent: a chord with plain members is counted by the result backend, "
                f"which failed ({describe(error)})."
            ) from None


def _ensure_chords_allowed(_backend: Any, theirs: Any) -> None:
    if current.get() is None:
        theirs()


def _apply_chord(backend: Any, theirs: Any, frozen: Any, body: Any, **options: Any) -> Any:
    if (plan := current.get()) is None:
        return theirs(frozen, body, **options)
    group_id, results = frozen
    header = header_being_sent()
    if header is not None and (join := plan.adopt(header, _shape(results), body)):
        plan.joins.append(join)
    else:
        plan.celerys_chords.add(group_id)
        plan.backend_calls.append(partial(_open_celerys, backend, theirs, frozen, body, options))
    return None


def _open_celerys(backend: Any, apply: Any, frozen: Any, body: Any, options: Any) -> None:
    backend.ensure_chords_allowed()
    apply(frozen, body, **options)


def _shape(results: Any) -> list[Any]:
    return [_shape(each.results) if isinstance(each, ResultSet) else each.id for each in results]


def _set_chord_size(_backend: Any, theirs: Any, group_id: str, size: int) -> None:
    if (plan := current.get()) is None:
        theirs(group_id, size)
    elif group_id in plan.celerys_chords:
        plan.backend_calls.append(partial(theirs, group_id, size))


def _add_pending_result(_backend: Any, theirs: Any, result: Any, *more: Any, **options: Any) -> Any:
    if _is_preparing.get():  # nobody waits for the results that a backend makes for itself
        return result
    if (plan := current.get()) is None:
        return theirs(result, *more, **options)
    plan.subscriptions.append(partial(theirs, result, *more, **options))
    return result


_HOOKS: dict[str, Callable[..., Any]] = {
    "ensure_chords_allowed": _ensure_chords_allowed,
    "apply_chord": _apply_chord,
    "set_chord_size": _set_chord_size,
    "add_pending_result": _add_pending_result,
}
