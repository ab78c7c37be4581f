"""What a body or a `reconcile` knows about the operation that it serves."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast, overload

from ..base.finishing import finished
from ..coroutines.event_loop import running_loop, why_not_here
from ..coroutines.off_the_loop import off_the_loop, where_it_can_run
from ..coroutines.unawaited import MustBeAwaited, Over
from ..definitions.keys import idempotency_key
from ..definitions.options import is_async
from ..errors import InvalidCall, NotFound, SetupError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")
_AsyncStep = Callable[["CurrentOperation"], Awaitable[T]]


@dataclass(frozen=True)
class Applied:
    """Returned by `reconcile` when it has found the effect. `result` becomes the receipt."""

    result: Any = None


class Flow(Protocol):
    """The attempt of a `steps` task."""

    def step(
        self, name: str, function: Callable[["CurrentOperation"], Any], given: Mapping[str, Any]
    ) -> Any: ...

    def sleep(self, name: str, duration: object) -> None: ...

    def wait_for(self, name: str, timeout: object) -> Any: ...

    def note_unawaited(self, call: str) -> None: ...


class CurrentOperation:
    """What `current_operation()` returns, and what a step is given. Only the guard makes one."""

    __slots__ = (
        "_cancel_requested",
        "_concurrency_key",
        "_flow",
        "_generation",
        "_has_given_key",
        "_outer",
        "_session",
        "attempt",
        "key",
        "slot",
    )

    def __init__(
        self,
        key: str,
        attempt: int,
        generation: int,
        cancel_requested: Callable[[str], bool],
        concurrency_key: str | None,
    ) -> None:
        self.key = key
        self.attempt = attempt
        self.slot = current_slot.get()
        self._generation = generation
        self._has_given_key = False
        self._concurrency_key = concurrency_key
        self._cancel_requested = cancel_requested
        self._session: Callable[[], Session] | None = None
        self._flow: Flow | None = None
        self._outer = _current.get()

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt. Give it to the provider."""
        self._has_given_key = True
        return idempotency_key(self.key, self._generation)

    @property
    def session(self) -> "Session":
        """A SQLAlchemy session whose writes commit together with the receipt."""
        if self._session is None:
            raise SetupError(f'{self.key!r} has no session. Declare effect="transactional".')
        return self._session()

    @property
    def cancel_requested(self) -> bool:
        """Asks Postgres. To stop without an unknown outcome, raise `NotApplied`."""
        return self._cancel_requested(self.key)

    @overload
    def step(self, name: str, fn: "_AsyncStep[T]", **options: Any) -> T: ...

    @overload
    def step(self, name: str, fn: Callable[["CurrentOperation"], T], **options: Any) -> T: ...

    def step(self, name: str, fn: Callable[["CurrentOperation"], Any], **options: Any) -> Any:
        """Runs `fn(step)` as an operation of its own, or returns the receipt that it has.

        The options say what its effect is, how it is retried and how it is undone.
        """
        flow = self._flow_for("step")
        _refuse_what_cannot_be_awaited(name, fn, options.get("reconcile"))
        if is_async(options.get("undo")) and (refusal := why_not_here(f"The undo of {name!r}")):
            raise SetupError(refusal)
        return flow.step(name, fn, options)

    def sleep(self, name: str, seconds: float | timedelta | datetime) -> None:
        """Goes on later, holding no worker. The time is fixed when this is first reached."""
        self._flow_for("sleep").sleep(name, seconds)
        return cast("None", Over() if running_loop() else None)

    def wait_for(self, name: str, timeout: float | timedelta | datetime | None = None) -> Any:
        """The data of that signal, or `TimeoutError`. It holds no worker meanwhile."""
        return self._flow_for("wait_for").wait_for(name, timeout)

    @overload
    def step_async(
        self, name: str, fn: "_AsyncStep[T]", **options: Any
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def step_async(
        self, name: str, fn: Callable[["CurrentOperation"], T], **options: Any
    ) -> Coroutine[Any, Any, T]: ...

    def step_async(
        self, name: str, fn: Callable[["CurrentOperation"], Any], **options: Any
    ) -> Coroutine[Any, Any, Any]:
        """`step()` for an `async def` body. Several may run at once."""
        return self._to_await(self.step, name, where_it_can_run(fn), **options)

    def sleep_async(
        self, name: str, seconds: float | timedelta | datetime
    ) -> Coroutine[Any, Any, None]:
        return self._to_await(self.sleep, name, seconds)

    def wait_for_async(
        self, name: str, timeout: float | timedelta | datetime | None = None
    ) -> Coroutine[Any, Any, Any]:
        return self._to_await(self.wait_for, name, timeout)

    def _to_await(
        self, method: Callable[..., Any], name: str, /, *args: Any, **options: Any
    ) -> Coroutine[Any, Any, Any]:
        called = f"{method.__name__}_async"
        on_dropped = partial(self._flow_for(called).note_unawaited, f"op.{called}({name!r})")
        return MustBeAwaited(off_the_loop(name, method, *args, **options), on_dropped)

    def _flow_for(self, method: str) -> Flow:
        if self._flow is None:
            raise SetupError(
                f"{self.key!r} cannot have steps, undos or waits. Call {method}() in the body of "
                'an effect="steps" task, and not inside a step.'
            )
        return self._flow

    def __repr__(self) -> str:
        return f"<CurrentOperation {self.key!r}, attempt {self.attempt}>"


_current: ContextVar[CurrentOperation | None] = ContextVar("onceproof_operation", default=None)
# The moment for which beat scheduled the call that is passing through the guard.
current_slot: ContextVar[datetime | None] = ContextVar("onceproof_slot", default=None)


def current_operation() -> CurrentOperation:
    operation = _current.get()
    if operation is None:
        raise NotFound(
            "No operation is running here. Call current_operation() in the body of a guarded "
            "task or in its reconcile, on the thread that Celery called."
        )
    return operation


def has_given_idempotency_key() -> bool:
    """Whether the attempt that is running has asked for it, so that a provider may know it."""
    return current_operation()._has_given_key


def current_key() -> str | None:
    operation = _current.get()
    return operation.key if operation else None


def is_inside(key: str) -> bool:
    operation = _current.get()
    while operation is not None and operation.key != key:
        operation = operation._outer
    return operation is not None


def _refuse_what_cannot_be_awaited(name: str, *functions: object) -> None:
    if not any(map(is_async, functions)):
        return
    if refusal := why_not_here(f"The step {name!r}"):
        raise SetupError(refusal)
    if running_loop():
        raise SetupError(
            f"The step {name!r} is async, and op.step() would block the event loop that it needs. "
            "Write `await op.step_async(...)`."
        )


def refuse_to_wait_for_own_seat(key: str, concurrency_key: str | None) -> None:
    operation = _current.get() if concurrency_key is not None else None
    while operation is not None:
        if operation._concurrency_key == concurrency_key:
            raise InvalidCall(
                f"{operation.key!r} holds the concurrency key {concurrency_key!r}, so it cannot "
                f"wait for {key!r}, which needs it too. Enqueue that call and return, or call a "
                "plain function."
            )
        operation = operation._outer


def serve(
    operation: CurrentOperation,
    function: Callable[[CurrentOperation], Any],
    *,
    session: Callable[[], Any] | None = None,
    flow: Flow | None = None,
) -> Any:
    """Calls the function with this operation as the current one."""
    operation._session, operation._flow = session, flow
    reset = _current.set(operation)
    try:
        return finished(function(operation))
    finally:
        _current.reset(reset)
        operation._session = operation._flow = None
