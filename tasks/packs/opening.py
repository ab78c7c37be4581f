"""Makes a request of each member, by the strategy that Celery would use for its message."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kombu

from ...models.outbox import Message
from ..messages import envelope
from ..messages.headers import headers_of
from ..worker.request import GuardedRequest


class MemberMessage(kombu.Message):
    """No broker knows it. The outbox does, and is told by its request."""

    def __init__(self, app: Any, pack: Any, key: str, message: Message, token: str) -> None:
        headers = headers_of(app, key, message, pack.headers.get("origin"))
        headers[envelope.TICKET_HEADER] = pack.headers.get(envelope.TICKET_HEADER)
        reply_to = envelope.opened(message.envelope).get("properties", {}).get("reply_to", "")
        body, content_type, content_encoding = message.body.unpack()
        super().__init__(
            body,
            content_type=content_type,
            content_encoding=content_encoding,
            delivery_info=pack.delivery_info,
            properties={**pack.properties, "correlation_id": message.task_id, "reply_to": reply_to},
            headers=headers,
            accept=pack.accept,
            channel=pack.channel,
        )
        self.pack_token = token

    def ack(self, multiple: bool = False) -> None:
        pass


class Opener:
    """Stands in for the consumer, and keeps the requests that would go to the pool."""

    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        self._strategies: dict[str, Callable[..., Any]] = {}
        self._opened: dict[Any, GuardedRequest | None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.consumer, name)

    def on_task_request(self, request: GuardedRequest) -> None:
        if request.message in self._opened:
            self._opened[request.message] = request
        else:  # a strategy of the app's own has held it back
            self.consumer.on_task_request(request)

    def open(self, task: Any, messages: Sequence[MemberMessage]) -> list[GuardedRequest]:
        if task.name not in self._strategies:
            self._strategies[task.name] = task.start_strategy(task.app, self)
        strategy, callbacks = self._strategies[task.name], self.consumer.on_task_message
        self._opened.update(dict.fromkeys(messages))
        try:
            for message in messages:
                strategy(message, None, _ignore, _ignore, callbacks)
        finally:
            requests = [self._opened.pop(message) for message in messages]
        return [request for request in requests if request is not None]


def readable(
    app: Any, pack: Any, members: Mapping[str, Message], token: str
) -> list[MemberMessage]:
    """Empty if any is not. Alone, each is then told what is wrong with it."""
    try:
        messages = [MemberMessage(app, pack, *member, token) for member in members.items()]
        is_whole = all(isinstance(message.payload[1], dict) for message in messages)
    except Exception:
        return []
    return messages if is_whole else []


def _ignore(*_: Any) -> None:
    pass
