"""The base class of guarded tasks. It stays light: every process that imports a task loads it."""

import difflib
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

from celery import VERSION, Celery, Task
from celery.exceptions import Retry
from celery.local import Proxy
from celery.utils.imports import symbol_by_name

from ..jobs.base.finishing import finished
from ..jobs.coroutines.event_loop import running_loop, why_not_here
from ..jobs.coroutines.scope import current_scope
from ..jobs.definitions import options
from ..jobs.definitions.options import as_delay
from ..jobs.definitions.parameters import signature_of
from ..jobs.definitions.task import Definition
from ..jobs.errors import NotApplied, SetupError, WrongArguments
from ..jobs.execution.context import current_operation
from . import django_project, hooks
from .messages.envelope import KEY_HEADER
from .messages.notes import notes_of
from .messages.serialisation import NO_FOLLOWERS, KombuCodec, serializer_for, simplify
from .names import APP_ATTRIBUTE
from .patches.tasks import (
    check_arguments,
    default_options,
    is_on_celerys_behalf,
    with_models_dumped,
    wrap_inside_pydantic,
)

_RATED = "_onceproof_rated"
_CELERY_OPTIONS = (
    "autoretry_for",
    "default_retry_delay",
    "max_retries",
    "rate_limit",
    "retry_backoff",
    "retry_backoff_max",
    "retry_jitter",
    "retry_kwargs",
)


class DeferredRetry(Retry):
    """Raised by `retry()`. Nothing is sent: the guard decides, and the outbox does the waiting."""

    countdown: float
    changes: Mapping[str, Any]
    cause: BaseException | None


class Host(Protocol):
    """What a guarded task needs of its app's Onceproof."""

    @property
    def codec(self) -> KombuCodec: ...

    def call(self, task: "OnceTask", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def replace(self, task: "OnceTask", signature: Any, theirs: Callable[[Any], Any]) -> Any: ...


class _Body(NamedTuple):
    task: "OnceTask"
    task_id: str
    unthrown: list[DeferredRetry]  # what `retry(throw=False)` has asked for
    scope: object  # the coroutines around the call, if any
    request: Any
    began: float


_bodies: ContextVar[tuple[_Body, ...]] = ContextVar("onceproof_bodies", default=())


class OnceTask(Task):
    """A Celery task whose effect is applied once for each key."""

    _definition: Definition
    _has_aliases = False
    durable = True
    acks_late = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `base=OnceTask` would put the app's own task class out of force, and with it Flask's
        # app context. Celery's decorators name the app in the class that they make.
        if cls.__bases__ == (OnceTask,) and isinstance(app := vars(cls).get("app"), Celery):
            cls.__bases__ = (app.Task,) if issubclass(app.Task, OnceTask) else (OnceTask, app.Task)

    def __init__(self) -> None:
        super().__init__()
        self._define(self.name)  # before Celery registers it
        for name in hooks.NAMES - self.__dict__.keys():
            self.__dict__[name] = hooks.gated(self, name)
        if is_async := _is_async(self.run):
            wrap_inside_pydantic(self.run, partial(_finishing, self))
        if is_async or getattr(self, "autoretry_for", None):
            # Celery's autoretry and a `__call__` of the app's own must be around the work itself.
            self.__dict__["run"] = _finishing(self, self.run)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in hooks.NAMES and not hooks.is_gated(value):
            value = hooks.gated(self, name, value)
        super().__setattr__(name, value)

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        if cls.run is not Task.run:
            # Again, with the app's `task_annotations`, and the name that Celery gives a class.
            cls._define(cls.name or app.gen_task_name(cls.__name__, cls.__module__))
            _share_rate(app, cls._definition)
            if cls._definition.aliases and not vars(cls).get("_has_aliases"):
                cls._has_aliases = True
                if app.finalized:
                    _register_aliases(cls._definition, app)
                else:
                    register = partial(_register_aliases, cls._definition)
                    app.on_after_finalize.connect(register, weak=False)

    @classmethod
    def _define(cls, name: str | None) -> None:
        is_method = not isinstance(inspect.getattr_static(cls, "run"), staticmethod)
        cls._definition = define(name or cls.__name__, cls.run, cls, {}, is_method=is_method)

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        """Its deaths, time limits and revokes are left to the guard, not to Celery."""
        ours = symbol_by_name("onceproof.tasks.worker.request:GuardedRequest")
        theirs = symbol_by_name(self.Request)  # type: ignore[has-type]
        if not issubclass(theirs, ours):
            self.Request = type("GuardedRequest", (ours, theirs), {})
        return super().start_strategy(app, consumer, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return host_of(self.app).call(self, args, kwargs)

    if VERSION < (5, 5):

        def push_request(self, *args: Any, **kwargs: Any) -> None:
            """Outside a worker, Celery's `__call__` would show the body an empty request."""
            super().push_request(*args, **{**vars(self.request), **kwargs})

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        try:
            check_arguments(self, args or (), kwargs or {})
        except TypeError as error:
            if self.app.conf.task_always_eager or not is_on_celerys_behalf():
                raise WrongArguments(str(error)) from None
            # Raising would fail the task before it. This way it fails alone, under its own id.
            options = {**default_options(self), "ignore_result": self.ignore_result, **options}
            return self.app.send_task(self.name, args, kwargs, task_type=self, **options)
        if not self.durable:
            self._refuse_a_bad_call(args or (), kwargs or {}, options)
        return super().apply_async(args, kwargs, *more, **options)

    # A base of the project's own takes the place of Celery's class for Django, which has these.

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> Any:
        theirs = getattr(super(), "delay_on_commit", None)
        return (theirs or partial(django_project.on_commit, self.delay))(*args, **kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> Any:
        theirs = getattr(super(), "apply_async_on_commit", None)
        return (theirs or partial(django_project.on_commit, self.apply_async))(*args, **kwargs)

    def _refuse_a_bad_call(self, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
        """A durable call is checked as it is recorded."""
        host: Host | None = getattr(self.app, APP_ATTRIBUTE, None)
        # In a canvas, an error here would fail the task before, or cut a group short.
        in_canvas = options.get("group_id") or options.get("parent_id")
        if host is None or in_canvas or self.app.conf.task_always_eager:
            return
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            return  # Celery says what is wrong
        if options:
            host.codec.check_options(options)
        serializer = options.get("serializer") or self.serializer
        dumped = with_models_dumped(self, args, kwargs, serializer)
        _, args, kwargs = host.codec.as_received(*dumped, NO_FOLLOWERS, serializer)
        self._definition.key_of(args, kwargs, (options.get("headers") or {}).get(KEY_HEADER), "id")

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | None = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        request = self.request
        limit = self.max_retries if max_retries is None else max_retries
        if request.called_directly:
            raise exc or Retry("Task can be retried", None)
        if limit is not None and request.retries >= limit:
            raise exc or self.MaxRetriesExceededError(
                f"Can't retry {self.name}[{request.id}]",
                task_args=request.args,
                task_kwargs=request.kwargs,
            )
        if eta is not None and not countdown:
            now = self.app.now()
            countdown = (
                (eta if eta.tzinfo else eta.replace(tzinfo=now.tzinfo)) - now
            ).total_seconds()
        delay = as_delay(countdown)
        delay = (as_delay(self.default_retry_delay) or 0.0) if delay is None else delay
        retry = DeferredRetry(exc=exc, when=delay)
        retry.countdown, retry.cause = delay, exc
        call = {"args": args, "kwargs": kwargs}
        # An option that is None takes the old one away, as `expires=None` does.
        retry.changes = {**{k: v for k, v in call.items() if v is not None}, **options}
        if retry.changes:  # the message is written anew
            retry.changes = {**self._encoding_of(request), **retry.changes}
        if throw:
            raise retry
        if body := _body_of(self):
            body.unthrown.append(retry)
        return retry

    def _encoding_of(self, request: Any) -> dict[str, Any]:
        return {
            "serializer": serializer_for(notes_of(request).get("content_type"), self.serializer),
            "compression": getattr(request, "compression", None),
        }

    def replace(self, sig: Any) -> Any:
        if not is_in_body(self):
            raise SetupError(f"{self.name} can be replaced only from within its own body.")
        return host_of(self.app).replace(self, sig, super().replace)


def definition_of(task: OnceTask) -> Definition:
    return task._definition  # noqa: SLF001 - a public name could meet one of the user's options


def definition_named(app: Any, name: str) -> Definition | None:
    task = app.tasks.get(name)
    return definition_of(task) if isinstance(task, OnceTask) else None


def run_body(task: OnceTask, request: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Without the guard. The app's own task class may wrap the body, as Flask's does."""
    with _as_current(task, request):
        return finished(super(OnceTask, task).__call__(*args, **kwargs), _is_cancelled)


def _finishing(task: OnceTask, function: Callable[..., Any]) -> Callable[..., Any]:
    is_async = _is_async(function)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        body = _body_of(task)
        if body is None or body.scope is not current_scope():
            return function(*args, **kwargs)  # a bare `task.run()`, whose caller awaits it
        if is_async and (refusal := why_not_here(task.name)):
            raise NotApplied(refusal, retry=False)
        return finished(function(*args, **kwargs), _is_cancelled)

    return run


def refuse_to_block_the_loop(task: OnceTask) -> None:
    """A direct call waits, and its own coroutine would need the loop that it has stopped."""
    if running_loop() and _is_async(type(task).run):
        raise SetupError(
            f"{task.name} is called directly from an async body. Send it with "
            ".delay(), or write `await asyncio.to_thread(task, ...)`."
        )


def _is_cancelled() -> bool:
    return current_operation().cancel_requested


def _is_async(function: Callable[..., Any]) -> bool:
    return options.is_async(function) or options.is_async(inspect.unwrap(function))


def run_before_start(
    task: OnceTask, request: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    if type(task).before_start is not Task.before_start and not request.called_directly:
        with _as_current(task, request):
            hooks.ungated(task.before_start)(request.id, args, kwargs)


@contextmanager
def _as_current(task: OnceTask, request: Any) -> Iterator[None]:
    body = _Body(task, request.id, [], current_scope(), request, time.monotonic())
    reset = _bodies.set((*_bodies.get(), body))
    if is_pushed := task.request_stack.top is not request:
        task.request_stack.push(request)
    try:
        yield
    finally:
        if is_pushed:
            task.request_stack.pop()
        _bodies.reset(reset)
    if body.unthrown:
        raise body.unthrown[-1]


def is_in_body(task: OnceTask) -> bool:
    """Whether the body of the task's current request is running."""
    return _body_of(task) is not None


def running_bodies() -> list[tuple[OnceTask, Any, float]]:
    """From the outermost in: each one's task, its request, and when it began."""
    return [(body.task, body.request, body.began) for body in _bodies.get()]


def _body_of(task: OnceTask) -> _Body | None:
    return next((b for b in _bodies.get() if b.task is task and b.task_id == task.request.id), None)


def define(
    name: str,
    function: Callable[..., Any],
    base: type,
    given: Mapping[str, Any],
    *,
    is_method: bool,
) -> Definition:
    """Checks a task's options, which are in `given` or else on its class."""
    if options.yields(function) or options.yields(inspect.unwrap(function)):
        raise SetupError(
            f"{name} has a `yield`, which makes it a generator. A task must be an ordinary "
            "function or an `async def`: do the work in a loop, and return a list."
        )
    _refuse_async_hooks(name, base, given)
    if given.get("acks_late", getattr(base, "acks_late", True)) is False:
        raise SetupError(f"{name}: a guarded task needs acks_late. Leave that option out.")
    _refuse_a_way_around_the_guard(name, base)
    _refuse_typos(name, given or vars(base))
    chosen = {}
    for option in (*options.DEFAULTS, *_CELERY_OPTIONS):
        # Not getattr, which would bind a function as a method.
        owner = next(
            (kind for kind in base.__mro__ if option in vars(kind) and kind is not Task), None
        )
        if option in given or owner is not None:
            value = given[option] if option in given else vars(owner)[option]
            chosen[option] = value.__func__ if isinstance(value, staticmethod) else value
            if is_method and inspect.isfunction(value) and _takes_self(value):
                chosen[option] = partial(value, Proxy(lambda: base.app.tasks[name]))  # type: ignore[attr-defined]
    if chosen.get("rate_limit"):
        if chosen.get("batch") not in (None, 1):
            raise SetupError(
                f"{name}: Celery's rate_limit counts messages, so it cannot go with batch."
            )
        chosen["batch"] = 1
    if name.startswith("onceproof."):
        chosen["breaker"] = None  # one todo's or canvas's trouble must not hold another's
        chosen["batch"] = 1  # how long one took says nothing of the next
    signature = signature_of(function)
    if is_method:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    return Definition(
        name, signature, chosen, simplify, getattr(inspect.unwrap(function), "__globals__", {})
    )


def _share_rate(app: Any, definition: Definition) -> None:
    """A task that names a rate key and no rate keeps to the one that another gives it."""
    if not definition.has_rate_key:
        return
    known: dict[str, Definition] = vars(app).setdefault(_RATED, {})
    known.pop(definition.name, None)
    sharing = [it for it in known.values() if it.rate_key_source == definition.rate_key_source]
    given = next((it.rate for it in sharing if it.rate), None)
    if given and definition.rate and given[:2] != definition.rate[:2]:
        raise SetupError(
            f"{definition.name} gives the rate key {definition.rate_key_source!r} the rate "
            f"{definition.rate}, and {given.owner} gives it {given}. Give both the same."
        )
    for each in (*sharing, definition):
        each.rate = each.rate or given or definition.rate
    known[definition.name] = definition


def _register_aliases(definition: Definition, sender: Any, **_: Any) -> None:
    """Messages that were sent under an old name reach the task too."""
    tasks = sender.tasks
    task = tasks[definition.name]
    for alias in definition.aliases:
        if tasks.setdefault(alias, task) is not task:
            raise SetupError(
                f"{definition.name} has the alias {alias!r}, which is another task's name. "
                "Remove that task, or the alias."
            )
    # Celery's logs go by the name that it meets last.
    tasks[definition.name] = tasks.pop(definition.name)


def _takes_self(function: Callable[..., Any]) -> bool:
    return next(iter(signature_of(function).parameters), None) == "self"


def _refuse_a_way_around_the_guard(name: str, base: type) -> None:
    """The usual recipe for a `__call__` of one's own ends in `self.run()`."""
    for kind in base.__mro__[: base.__mro__.index(OnceTask)]:
        code = getattr(inspect.unwrap(vars(kind).get("__call__", len)), "__code__", None)
        if code and "run" in code.co_names and "__call__" not in code.co_names:
            raise SetupError(
                f"{name}: {kind.__name__}.__call__ calls run() itself, which would skip the guard. "
                "Call super().__call__(*args, **kwargs) there, or put that __call__ in a class "
                "that comes after OnceTask among the bases."
            )


def _refuse_async_hooks(name: str, base: type, given: Mapping[str, Any]) -> None:
    for hook in (*sorted(hooks.NAMES | {"on_retry"}), "__call__"):
        if options.is_async(given.get(hook) or getattr(base, hook, None)):
            raise SetupError(
                f"{name}: {hook} is an `async def`, which Celery would never await. "
                "Make it an ordinary function, or do that work in the body."
            )


def _refuse_typos(name: str, given: Mapping[str, Any]) -> None:
    """Celery takes any option, so `efect=` would silently leave the default in force."""
    for option in given:
        if option in options.DEFAULTS or option in vars(Task) or option.startswith("_"):
            continue
        if option == "undo":
            raise SetupError(
                f'{name}: undo is an option of op.step(), in the body of an effect="steps" task.'
            )
        if nearest := difflib.get_close_matches(option, options.DEFAULTS, n=1, cutoff=0.85):
            raise SetupError(f"{name} has no option {option!r}. Did you mean {nearest[0]!r}?")


def host_of(app: Any) -> Host:
    host: Host | None = getattr(app, APP_ATTRIBUTE, None)
    if host is None:
        raise SetupError(
            "This Celery app has guarded tasks but no Onceproof. "
            "Add `once = Onceproof(app)` where the app is made."
        )
    return host
