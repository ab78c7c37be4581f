"""The signature that follows a group: checked and stored now, and composed when it is due."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from celery import Signature

from ...jobs.base import tracing
from ...jobs.definitions import digests
from ...jobs.definitions.keys import LONGEST_KEY
from ...jobs.errors import InvalidCall, KeyConflict
from ...jobs.groups import Then
from ...jobs.outbox.enqueue import Submission
from ...models.payload import Payload
from ...models.states import State
from ..messages.envelope import KEY_HEADER
from ..messages.serialisation import KombuCodec, serializer_for
from ..task import definition_named
from . import signatures
from .compose import Composer
from .headers import traced


class SignatureThens:
    def __init__(self, app: Any, codec: KombuCodec, composer: Composer) -> None:
        self._app = app
        self._codec = codec
        self._composer = composer

    def prepare(self, group: str, signature: object) -> Then:
        try:
            return self._prepare(group, signatures.single(signature))
        except (InvalidCall, KeyConflict) as error:
            raise type(error)(
                f"`then` cannot follow the group {group!r}, as an operation whose first argument "
                f"is the counts. {error}"
            ) from None

    def is_same(self, digest: str, other: str) -> bool:
        (*call, ours, body), (*other_call, theirs, other_body) = map(json.loads, (digest, other))
        if ours and theirs:
            return call == other_call and not digests.differences(ours, theirs)
        return call == other_call and bool(body == other_body)

    def complete(self, payload: str, counts: dict[str, int]) -> Submission:
        key, queue, *body = json.loads(payload)
        signature = Signature(self._codec.load(Payload(*body)), app=self._app)
        definition = definition_named(self._app, signature["task"])
        if definition is None and queue:  # only the sender had the task, and so its route
            signature["options"].setdefault("queue", queue)
        has_own_key = definition is not None and definition.has_key
        return self._with_counts(signature, counts, None if has_own_key else key)

    def _prepare(self, group: str, signature: Signature) -> Then:
        definition = definition_named(self._app, signature["task"])
        headers = signature["options"].get("headers")
        is_named = isinstance(headers, Mapping) and KEY_HEADER in headers
        key = None if is_named or (definition and definition.has_key) else _default_key(group)
        # The largest counts that there could be, so that the real ones fit the limits too.
        new, other = (
            self._with_counts(signature, dict.fromkeys(map(str, State), count), key).new
            for count in (10**12, 0)
        )
        if new.key != other.key:
            raise InvalidCall("Its key is made from the counts. Make it from another argument.")
        message = new.message
        serializer = serializer_for(message.body.content_type, self._app.conf.task_serializer)
        stored = dict(signature)
        if tracing.is_on():  # the sweeper that sends it is in no trace
            stored["options"] = {**signature["options"], "headers": traced(self._app, headers)}
        body = self._codec.dump_canvas(stored, serializer)
        identity = message.task, new.plain_key or new.key, new.digests, _hashed(message.body.text)
        payload = json.dumps([new.key, message.queue, *body])
        return Then(new.key, new.plain_key, payload, json.dumps(identity))

    def _with_counts(
        self, signature: Signature, counts: dict[str, int], key: str | None
    ) -> Submission:
        args = signature["args"] if signature["immutable"] else (counts, *signature["args"])
        call = Signature({**signature, "args": args}, app=self._app)
        return self._composer.submission(call, key)


def _default_key(group: str) -> str:
    key = f"then:{group}"
    return key if len(key) <= LONGEST_KEY else f"then:{_hashed(group)}"


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
