"""Where Celery's canvases and backends call into ours. It stays light: plain tasks pass too."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any

from celery import signals

from ...jobs.errors import WrongArguments
from ..messages.options import signatures_in
from ..names import APP_ATTRIBUTE
from ..patches.backend_hooks import around
from ..patches.canvas import around_sending, pause_between_members
from ..patches.tasks import is_on_celerys_behalf
from ..sending.entry import collected_by
from . import trees
from .places import place_of

if TYPE_CHECKING:
    from .canvases import Canvases
    from .chord_endings import ChordEndings

# A generator that waits this long for a member may never end, or may wait for those before it.
# Its members are recorded one by one as they come, and its chord is Celery's.
_STREAMS_PAUSE = 0.75
_is_streaming: ContextVar[bool] = ContextVar("onceproof_streaming", default=False)


def take_over_canvases(app: Any) -> None:
    around_sending(_apply_async)
    theirs = app.send_task

    @wraps(theirs)
    def send_task(name: str, *args: Any, **options: Any) -> Any:
        if options.get("link") or options.get("link_error"):
            _refuse_links_that_cannot_fit(app, name, options)
            _give_links_their_ids(app, name, options)
        return theirs(name, *args, **options)

    app.send_task = send_task


def _canvases_of(app: Any) -> "Canvases":
    canvases: Canvases = getattr(app, APP_ATTRIBUTE).runtime.canvases
    return canvases


def _chord_endings_of(app: Any) -> "ChordEndings":
    endings: ChordEndings = getattr(app, APP_ATTRIBUTE).runtime.chord_endings
    return endings


def _apply_async(theirs: Callable[..., Any], canvas: Any, /, *args: Any, **options: Any) -> Any:
    is_a_stream = _is_streaming.get() or pause_between_members(canvas) > _STREAMS_PAUSE
    app = canvas.app
    if not hasattr(app, APP_ATTRIBUTE) or app.conf.task_always_eager:
        return theirs(canvas, *args, **options)
    if collected_by(app) is not None:
        if options.get("chord", True) is None:  # it would take the place of an inner chord's body
            del options["chord"]
        return theirs(canvas, *args, **options)
    body = args[1].get("body") if len(args) > 1 and isinstance(args[1], Mapping) else None
    if is_a_stream:
        reset = _is_streaming.set(True)  # for a chord's header, which Celery makes anew
        try:
            return theirs(canvas, *args, **options)
        finally:
            _is_streaming.reset(reset)
    if not any(_is_ours(app, part) for part in trees.peek([canvas, body])):
        return theirs(canvas, *args, **options)
    return _canvases_of(app).send(theirs, canvas, args, options)


def _is_ours(app: Any, part: Mapping[str, Any]) -> bool:
    return trees.is_durable(app, part) or bool(place_of(trees.options_of(part).get("chord")))


def _refuse_links_that_cannot_fit(app: Any, name: str, options: dict[str, Any]) -> None:
    """Only where the call is first sent. In a worker, such a link fails alone."""
    if collected_by(app) is None and trees.guarded(app, {"task": name}):
        from .checks import check_links

        try:
            check_links(app, options)
        except WrongArguments:
            if not is_on_celerys_behalf():
                raise


def _give_links_their_ids(app: Any, name: str, options: dict[str, Any]) -> None:
    """Whoever sends a guarded link, and however often, then sends the same operation."""
    is_durable = trees.is_durable(app, {"task": name})
    # A guarded task may fail again after a person's retry, and its errbacks then run again.
    for option in ("link",) if is_durable else trees.LINKS:
        parts = signatures_in(options.get(option))
        if not [part for part in parts if trees.guarded(app, part)]:
            continue
        options["task_id"] = options.get("task_id") or str(uuid.uuid4())
        links = options[option] = trees.copied(options[option])
        # Under a guarded task's id, the same call with the same links is a copy.
        ids = _ids(f"{options['task_id']} {links!r}" if is_durable else uuid.uuid4().hex)
        for task in trees.tasks_in(links):
            task["options"].setdefault("task_id", next(ids))


def _ids(seed: str) -> Iterator[str]:
    space = uuid.uuid5(uuid.NAMESPACE_OID, ascii(seed))
    return (str(uuid.uuid5(space, str(number))) for number in itertools.count())


def count_parts_in_postgres(backend: Any) -> None:
    around(backend, "on_chord_part_return", _on_chord_part_return)
    around(backend, "add_to_chord", _add_to_chord)


@signals.task_prerun.connect(weak=False)
def _before_any_task(task: Any, **_: Any) -> None:
    """A plain task gets a place by replacing a member, or by being added to the chord."""
    request = task.request
    if (request.chord or request.chain) and hasattr(task.app, APP_ATTRIBUTE):
        count_parts_in_postgres(task.backend)


@signals.task_received.connect(weak=False)
def _before_any_time_limit(request: Any, **_: Any) -> None:
    """The worker's main process reports those that are killed or revoked."""
    if request.chord and hasattr(request.app, APP_ATTRIBUTE):
        count_parts_in_postgres(request.task.backend)


def _on_chord_part_return(
    backend: Any, theirs: Any, request: Any, state: str, result: Any, *more: Any, **options: Any
) -> Any:
    if place := place_of(request.chord):
        return _chord_endings_of(backend.app).part_returned(place, request.id, state, result)
    return theirs(request, state, result, *more, **options)


def _add_to_chord(backend: Any, theirs: Any, group_id: str, result: Any) -> Any:
    task = backend.app.current_task
    shared = task.request.chord if task else None
    if (place := place_of(shared)) is None:
        return theirs(group_id, result)
    # The new member has just been given this very object, so the request gets another.
    added = _chord_endings_of(backend.app).new_place(place.join_id)
    for request in task.request_stack.stack:
        if request.chord is shared:
            request.chord = place.as_option()
    shared["args"] = list(added)  # type: ignore[index]
    return None
