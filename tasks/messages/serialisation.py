"""Arguments and results, through the application's own serialisers and within its limits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from celery.result import ResultBase
from kombu import serialization
from kombu.exceptions import KombuError
from kombu.utils.json import JSONEncoder

from ...config.settings import Settings
from ...jobs.base.sizes import surely_exceeds
from ...jobs.base.text import describe
from ...jobs.definitions.fingerprint import is_plain_data
from ...jobs.errors import InvalidCall
from ...models.payload import Payload
from . import options

NO_FOLLOWERS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}

_PICKLE = "application/x-python-serialize"
# Kombu's JSON reads a dict with this key as a value of another type, or not at all.
TYPE_MARKER = "__type__"
# What is only somewhat too large is written out, and its size is known exactly.
_SLACK = 4
_CANVAS_IN_CALLS = 16
_LEAST_CANVAS_LIMIT = 16 * 2**20

simplify = JSONEncoder().default


class KombuCodec:
    def __init__(self, app: Any, settings: Settings) -> None:
        conf = app.conf
        self._settings = settings
        self._result_serializer = conf.result_serializer
        self._accepted = serialization.prepare_accept_content(conf.accept_content)
        self._accepted_results = serialization.prepare_accept_content(
            conf.result_accept_content or conf.accept_content
        )

    def dump_result(self, value: object) -> Payload:
        if value is None:
            return self._no_result
        if isinstance(value, ResultBase) and self._result_serializer != "pickle":
            value = value.as_tuple()  # as Celery's backends store it
        return dump(value, self._result_serializer)

    @cached_property
    def _no_result(self) -> Payload:
        return dump(None, self._result_serializer)

    def load_result(self, payload: Payload) -> Any:
        return serialization.loads(*payload.unpack(), accept=self._accepted_results)

    def load(self, body: Payload) -> Any:
        """Never unpickles, unless the app's `accept_content` allows it."""
        return serialization.loads(*body.unpack(), accept=self._accepted)

    def load_arguments(self, body: Payload) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs, _ = self.load(body)
        return list(args), dict(kwargs)

    def check_options(self, given: Mapping[str, Any]) -> None:
        """Refuses what could not be obeyed, also in the signatures that follow the call."""
        options.check(given)
        if followers := [given[name] for name in options.FOLLOWERS if given.get(name) is not None]:
            self.check_canvas(followers)

    def check_canvas(self, canvas: Any) -> None:
        for signature in options.signatures_in(canvas):
            options.check(signature.get("options") or {})
        if surely_exceeds((canvas,), self.canvas_limit, "the canvas"):
            raise self._canvas_too_large()

    def dump_canvas(self, canvas: Any, serializer: str) -> Payload:
        body = _dump_or_refuse(canvas, serializer, "The canvas")
        if body.size > self.canvas_limit:
            raise self._canvas_too_large()
        self._read_back(body)
        return body

    def dump_call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        followers: Mapping[str, Any],
        serializer: str,
        *,
        is_delivered: bool = False,
    ) -> tuple[Payload, bool]:
        """A message's body, and whether a worker will get the very same arguments from it."""
        values, limit = [*args, *kwargs.values()], self._settings.max_argument_bytes
        is_plain = is_plain_data(values, self._settings.max_argument_depth)
        if not is_delivered and surely_exceeds(values, _SLACK * limit, "the arguments"):
            raise _arguments_too_large(f"more than {_SLACK * limit}", limit)
        call = args, kwargs, {} if followers == NO_FOLLOWERS else followers
        body = _dump_or_refuse(call, serializer, "The arguments")
        # The limit is on the arguments, not on the canvas that travels with them.
        if body.size > limit:
            if (size := dump((args, kwargs), serializer).size) > limit:
                raise _arguments_too_large(str(size), limit)
            if not is_delivered and body.size - size > self.canvas_limit:
                raise self._canvas_too_large()
        return body, is_plain and TYPE_MARKER not in body.text

    def as_received(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        followers: Mapping[str, Any],
        serializer: str,
    ) -> tuple[Payload, list[Any], dict[str, Any]]:
        """A body, and the arguments as a worker will see them. Keys are made from those."""
        body, is_plain = self.dump_call(args, kwargs, followers, serializer)
        if not is_plain and (call := self._read_back(body)):
            args, kwargs, _ = call
            if not isinstance(kwargs, Mapping):
                raise InvalidCall(f"No worker could read a parameter named {TYPE_MARKER}.")
        return body, list(args), dict(kwargs)

    def _read_back(self, body: Payload) -> Any:
        data, content_type, encoding = body.unpack()
        if content_type == _PICKLE and content_type not in (self._accepted or ()):
            return None  # it is for workers whose app accepts it
        try:
            # Not `load`: these bytes were written a moment ago, by this process.
            return serialization.loads(data, content_type, encoding, accept=[content_type])
        except KombuError as error:
            raise InvalidCall(
                f"No worker could read these arguments ({describe(error)})."
            ) from None

    @property
    def canvas_limit(self) -> int:
        return max(_CANVAS_IN_CALLS * self._settings.max_argument_bytes, _LEAST_CANVAS_LIMIT)

    def _canvas_too_large(self) -> InvalidCall:
        return InvalidCall(
            f"The canvas has more than {self.canvas_limit} bytes. "
            "Pass ids in its signatures, or send it in pieces."
        )


def _arguments_too_large(size: str, limit: int) -> InvalidCall:
    return InvalidCall(
        f"The arguments have {size} bytes, and the limit is {limit}. "
        "Pass an id instead, or raise the max_argument_bytes setting."
    )


def _dump_or_refuse(value: object, serializer: str, what: str) -> Payload:
    if serializer == "raw":
        raise InvalidCall("The serializer 'raw' cannot write a call. Use 'json'.")
    try:
        return dump(value, serializer)
    except KombuError as error:
        raise InvalidCall(
            f"{what} cannot be serialised as {serializer} ({describe(error)}). "
            "Pass plain data, such as an id."
        ) from None


def dump(value: object, serializer: str) -> Payload:
    content_type, _, data = serialization.dumps(value, serializer)
    return Payload.of(content_type, data)


def serializer_for(content_type: str | None, otherwise: str) -> str:
    return str(serialization.registry.type_to_name.get(content_type, otherwise))
