"""Arguments and results, through the application's own serialisers and within its limits."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery.result import ResultBase
from kombu import serialization
from kombu.exceptions import KombuError
from kombu.utils.json import JSONEncoder

from ...config.settings import Settings
from ...jobs.base.text import describe
from ...jobs.definitions.fingerprint import is_plain_data
from ...jobs.errors import InvalidCall
from ...models.payload import Payload

NO_FOLLOWERS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}

_PICKLE = "application/x-python-serialize"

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
        if isinstance(value, ResultBase) and self._result_serializer != "pickle":
            value = value.as_tuple()  # as Celery's backends store it
        return dump(value, self._result_serializer)

    def load_result(self, payload: Payload) -> Any:
        return serialization.loads(*payload.unpack(), accept=self._accepted_results)

    def load(self, body: Payload) -> Any:
        """Never unpickles, unless the app's `accept_content` allows it."""
        return serialization.loads(*body.unpack(), accept=self._accepted)

    def load_arguments(self, body: Payload) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs, _ = self.load(body)
        return list(args), dict(kwargs)

    def dump_call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        followers: Mapping[str, Any],
        serializer: str,
    ) -> tuple[Payload, bool]:
        """A message's body, and whether a worker will get the very same arguments from it."""
        is_plain = is_plain_data([*args, *kwargs.values()], self._settings.max_argument_depth)
        try:
            body = dump((args, kwargs, {} if followers == NO_FOLLOWERS else followers), serializer)
        except KombuError as error:
            raise InvalidCall(
                f"The arguments cannot be serialised as {serializer} ({describe(error)}). "
                "Pass plain data, such as an id."
            ) from None
        limit = self._settings.max_argument_bytes
        # The limit is on the arguments, not on the canvas that travels with them.
        if body.size > limit and (size := dump((args, kwargs), serializer).size) > limit:
            raise InvalidCall(
                f"The arguments have {size} bytes, and the limit is {limit}. "
                "Pass an id instead, or raise the max_argument_bytes setting."
            )
        return body, is_plain

    def as_received(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        followers: Mapping[str, Any],
        serializer: str,
    ) -> tuple[Payload, list[Any], dict[str, Any]]:
        """A body, and the arguments as a worker will see them. Keys are made from those."""
        body, is_plain = self.dump_call(args, kwargs, followers, serializer)
        if is_plain:
            return body, list(args), dict(kwargs)
        data, content_type, encoding = body.unpack()
        if content_type == _PICKLE and content_type not in (self._accepted or ()):
            return body, list(args), dict(kwargs)  # for workers whose app accepts it
        try:
            # Not `load`: these bytes were written a moment ago, by this process.
            args, kwargs, _ = serialization.loads(
                data, content_type, encoding, accept=[content_type]
            )
        except KombuError as error:
            raise InvalidCall(
                f"No worker could read these arguments ({describe(error)})."
            ) from None
        return body, list(args), dict(kwargs)


def dump(value: object, serializer: str) -> Payload:
    content_type, _, data = serialization.dumps(value, serializer)
    return Payload.of(content_type, data)


def serializer_for(content_type: str | None, otherwise: str) -> str:
    return str(serialization.registry.type_to_name.get(content_type, otherwise))
