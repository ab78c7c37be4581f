"""Chords of guarded members. Postgres counts them, so they need nothing of the result backend."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...jobs.base import tracing
from ...jobs.base.codec import Receipts
from ...jobs.errors import InvalidCall
from ...jobs.joins import members
from ...models.joins import Member
from ...models.payload import Payload
from ...models.postgres.statement import Executor
from ..messages import routes
from ..messages.serialisation import KombuCodec
from ..patches.tasks import default_options
from ..sending.headers import traced
from . import trees
from .places import Place
from .plan import NewJoin

KIND = "chord"


class Chord(NamedTuple):
    body: Any
    shape: list[Any]  # its members' places, nested as the body gets their results
    queue: str | None  # of a member, so workers with Onceproof serve it
    origin: dict[str, str]  # the body's parent and root
    outlasts_failures: bool  # its members answer with a result however they end

    @property
    def route(self) -> dict[str, Any]:
        return {"queue": self.queue} if self.queue else {}


class Chords:
    def __init__(self, app: Any, codec: KombuCodec, receipts: Receipts) -> None:
        self._app = app
        self._codec = codec
        self._receipts = receipts

    def adopt(self, header: Any, ids: list[Any], body: Any) -> NewJoin | None:
        """Gives each member its place instead of the body, if all of them are guarded."""
        app, tasks = self._app, list(trees.tasks_in(header))
        if not any(_flat(ids)) or not all(trees.is_durable(app, task) for task in tasks):
            return None
        numbers = {id_: number for number, id_ in enumerate(dict.fromkeys(_flat(ids)))}
        # The same for a resend, whose group may have another id.
        made_of = [ids, [task["options"].get("task_id") for task in trees.tasks_in(body)]]
        join_id = f"{KIND}:{hashlib.sha256(json.dumps(made_of).encode()).hexdigest()[:32]}"
        for part in trees.walk(header):
            part["options"].pop("chord", None)
            number = numbers.get(part["options"].get("task_id"))
            if number is not None and not trees.kind_of(part):
                part["options"]["chord"] = Place(join_id, number).as_option()
        first = app.tasks[tasks[0]["task"]]
        options = {**default_options(first), **tasks[0]["options"]}
        kept = trees.copied(body)
        for task in trees.tasks_in(kept) if tracing.is_on() else ():  # the sweeper sends it
            task["options"]["headers"] = traced(app, task["options"].get("headers"))
        chord = Chord(
            kept,
            _mapped(ids, numbers.__getitem__),
            self._queue_of(first, tasks[0], options),
            self._origin(body, tasks[0], list(numbers)[-1]),
            all(getattr(app.tasks[task["task"]], "always_returns", False) for task in tasks),
        )
        serializer = options.get("serializer") or app.conf.task_serializer
        payload = self._codec.dump_canvas(list(chord), serializer)
        return NewJoin(join_id, KIND, len(numbers), json.dumps(payload))

    def read(self, payload: str) -> Chord:
        return Chord(*self._codec.load(Payload(*json.loads(payload))))

    def results(self, executor: Executor, join_id: str, chord: Chord) -> list[Any]:
        """Those of members that were added later come last."""
        found, size = {}, 0
        for member in members.in_order(executor, join_id):
            if (size := size + len(member.result or "")) > self._codec.canvas_limit:
                raise InvalidCall(
                    f"The chord's results have more than {self._codec.canvas_limit} bytes. "
                    "Have its members return ids, or make its body immutable."
                )
            found[member.place] = self._value_of(member)
        first = _mapped(chord.shape, found.__getitem__)
        placed = set(_flat(chord.shape))
        return first + [value for place, value in found.items() if place not in placed]

    def _origin(self, body: Any, member: Any, last_id: str) -> dict[str, str]:
        sender = self._app.current_worker_task
        root_id = body["options"].get("root_id") or member["options"].get("root_id")
        root_id = root_id or (sender and (sender.request.root_id or sender.request.id))
        return {"parent_id": last_id, "root_id": root_id or last_id}

    def _value_of(self, member: Member) -> Any:
        return self._receipts.unpack(member.result_type, member.result)

    def _queue_of(self, task: Any, signature: Any, options: dict[str, Any]) -> str | None:
        call = signature["args"], signature["kwargs"]
        routed = self._app.amqp.router.route(options, task.name, *call, task)
        return routes.destination(self._app, routed)[0]


def _flat(nested: list[Any]) -> Iterator[Any]:
    for each in nested:
        yield from _flat(each) if isinstance(each, list) else (each,)


def _mapped(nested: list[Any], change: Any) -> list[Any]:
    return [_mapped(each, change) if isinstance(each, list) else change(each) for each in nested]
