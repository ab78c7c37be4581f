"""The app's `send_task`, through which `.delay()`, signatures, canvases and beat all pass."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from celery import signals

from ...jobs.base.text import describe
from ...jobs.errors import (
    InvalidCall,
    OnceproofError,
    OutboxUnavailable,
    Unavailable,
    WrongArguments,
)
from ...jobs.outbox.sent_calls import Recorded, SentCalls
from ...models import outbox_writes
from ...models.postgres.connections import Interrupted
from ...models.postgres.statement import Executor
from ..messages.envelope import KEY_HEADER
from ..patches.result_backend import fail_locally
from ..patches.tasks import default_options, is_on_celerys_behalf
from . import signatures
from .compose import Composed, Composer
from .entry import collected_by, collection
from .notices import Notices

logger = logging.getLogger("onceproof")

# The caller may hold the key itself, in a transaction that cannot end until this call does.
_LOCK_TIMEOUT = "5s"
# They concern this call of `send_task`, and not its message.
_NOT_FOR_THE_MESSAGE = frozenset(
    {"add_to_parent", "connection", "producer", "publisher", "result_cls", "task_id", "task_type"}
)


@dataclass(slots=True, eq=False)
class Send:
    """One collected call. Until the commit, `options` and `key` may be changed."""

    name: str
    task: Any  # None if this app does not have it
    task_id: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: dict[str, Any]  # those that differ from the task's own. Replace a value to change it
    key: str | None  # None unless the task is guarded
    result: Any
    composed: Composed = field(repr=False)
    composed_with: dict[str, Any] = field(repr=False)
    recorded: Recorded | None = None  # for a guarded task, after the commit


class Sender:
    def __init__(
        self,
        app: Any,
        composer: Composer,
        calls: SentCalls,
        own_commit: Callable[[], AbstractContextManager[Executor]],
        after_commit: Callable[[set[str | None]], None],
    ) -> None:
        self._app = app
        self._composer = composer
        self._calls = calls
        self._own_commit = own_commit
        self._after_commit = after_commit
        self._notices = Notices(app)

    def send(self, name: str, task: Any, args: Any, kwargs: Any, given: Mapping[str, Any]) -> Any:
        """None if the call must go straight to the broker."""
        collected = collected_by(self._app)
        if self.is_for_another_broker(given):
            if collected is not None:
                raise InvalidCall(
                    f"{name} is sent on a connection to another broker, which the outbox does "
                    "not reach. Leave connection= and producer= out, or send it by itself."
                )
            return None
        if collected is not None:
            collected.append(send := self._prepare(name, task, args, kwargs, given, is_final=False))
        else:
            try:
                send = self._prepare(name, task, args, kwargs, given, is_final=True)
                self._commit_alone(send)
            except OnceproofError as error:
                is_unchecked = isinstance(error, WrongArguments) and not task.typing
                if not (is_unchecked or is_on_celerys_behalf()):
                    raise
                # Raising would fail the task before it. A worker records it, or fails it alone.
                logger.warning("%s goes straight to the broker: %s", name, describe(error))
                return None
            self.announce([send], given.get("producer"))
        if given.get("add_to_parent", True) and (parent := self._app.current_worker_task):
            parent.add_trail(send.result)
        return send.result

    @contextmanager
    def collecting(self) -> Iterator[list[Send]]:
        """Within it, `send_task` checks a call and returns its result, but sends nothing."""
        sends: list[Send] = []
        reset = collection.set((self._app, sends))
        try:
            yield sends
        finally:
            collection.reset(reset)

    def commit(self, executor: Executor, sends: Sequence[Send]) -> None:
        """Records all in the executor's transaction, or in one of their own. Then `announce`."""
        for send in sends:
            self._finish(send)
        self._notices.expect_replies([send.task_id for send in sends])
        guarded = [(send, call) for send in sends if (call := send.composed.call)]
        with executor.atomic() as transaction:
            records = self._calls.record_many(transaction, [call for _, call in guarded])
            for send in sends:
                if send.composed.call is None:
                    message, delay, not_before = send.composed.timed
                    outbox_writes.add(transaction, message, delay=delay, not_before=not_before)
        for (send, _), recorded in zip(guarded, records, strict=True):
            _note(send, recorded)

    def announce(self, sends: Sequence[Send], producer: Any = None) -> None:
        """For calls that have been committed. Also sends their signals and task-sent events."""
        self._after_commit({send.composed.timed.message.queue for send in sends})
        for send in sends:
            if notice := send.composed.notice:
                self._notices.sent(notice, producer)

    def is_for_another_broker(self, options: Mapping[str, Any]) -> bool:
        producer = options.get("producer") or options.get("publisher")
        connection = options.get("connection") or (producer and producer.connection)
        return bool(connection) and not self._notices.is_apps_broker(connection)

    def _prepare(
        self,
        name: str,
        task: Any,
        args: Any,
        kwargs: Any,
        given: Mapping[str, Any],
        *,
        is_final: bool,
    ) -> Send:
        args, kwargs = args or (), kwargs or {}
        if not isinstance(args, list | tuple):  # in Celery's own words
            raise TypeError("task args must be a list or tuple")
        if not isinstance(kwargs, Mapping):
            raise TypeError("task keyword arguments must be a mapping")
        usual = {**default_options(task), "ignore_result": task.ignore_result} if task else {}
        options = {
            option: value
            for option, value in given.items()
            if value is not usual.get(option) and option not in _NOT_FOR_THE_MESSAGE
        }
        task_id = str(given.get("task_id") or signatures.new_id())
        composed = self._composer.sent(
            name, task, task_id, (args, kwargs), options, tells_tracers=is_final
        )
        result = (given.get("result_cls") or self._app.AsyncResult)(task_id)
        result.ignored = given.get("ignore_result")
        return Send(
            name, task, task_id, args, kwargs, options, composed.key, result, composed, {**options}
        )

    def _finish(self, send: Send) -> None:
        has_new_key = send.key != send.composed.key and send.recorded is None
        is_unchanged = send.options.keys() == send.composed_with.keys() and all(
            value is send.composed_with[option] for option, value in send.options.items()
        )
        if has_new_key or not is_unchanged or signals.before_task_publish.receivers:
            if has_new_key:
                headers = send.options.get("headers") or {}
                send.options["headers"] = {**headers, KEY_HEADER: send.key}
            call = send.args, send.kwargs
            send.composed = self._composer.sent(
                send.name, send.task, send.task_id, call, send.options, tells_tracers=True
            )
            send.composed_with = {**send.options}

    def _commit_alone(self, send: Send) -> None:
        call = send.composed.call
        assert call is not None
        self._notices.expect_replies([send.task_id])
        is_in_doubt = False
        try:
            with self._own_commit() as database:
                try:
                    recorded = self._calls.record(database, call, _LOCK_TIMEOUT)
                except Interrupted:
                    is_in_doubt = True
                    recorded = self._calls.record(database, call, _LOCK_TIMEOUT, looks_first=True)
        except Unavailable as error:
            fate = (
                f"may not have been sent. To send it again safely, pass task_id={send.task_id!r}"
                if is_in_doubt
                else "was not sent"
            )
            raise OutboxUnavailable(f"{send.name} {fate}. {error}") from None
        _note(send, recorded)


def _note(send: Send, recorded: Recorded) -> None:
    send.key, send.recorded = recorded.key, recorded
    if recorded.refusal:
        fail_locally(send.result, recorded.refusal)
