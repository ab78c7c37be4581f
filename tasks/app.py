"""`Onceproof`: the object that an application holds. It only wires, and stays light until used."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from celery import Celery
from celery.local import Proxy

from ..jobs.errors import InvalidCall, SetupError
from ..jobs.snapshots import Operation
from . import django_project
from .canvases import helpers
from .canvases.entry import take_over_canvases
from .early_settings import check_settings
from .events import Events
from .names import APP_ATTRIBUTE, PACK_TASKS
from .patches.hidden_settings import hide_urls
from .pipelines import steps
from .plugins import join_beat_and_flower
from .sending.entry import take_over_sending
from .services import Services
from .task import OnceTask, define
from .worker.log_records import add_key_to_records

if TYPE_CHECKING:
    from ..jobs.admin.operations import Operations
    from ..jobs.groups import Groups
    from ..jobs.pipelines.pipeline import Rule
    from ..jobs.pipelines.python_runner import Planner, Verifier, Worker
    from ..jobs.pipelines.todos import Todos
    from ..jobs.reviews import Reviews
    from .runtime import Runtime
    from .typed import BindingDecorator, Decorator, P, R, TypedTask

_UNPACKING = "onceproof.tasks.packs.watch:strategy"


class Onceproof:
    def __init__(self, app: Celery, **settings: Any) -> None:
        if not isinstance(app, Celery):
            raise SetupError(f"Onceproof(app) takes your Celery app, not a {type(app).__name__}.")
        if hasattr(app, APP_ATTRIBUTE):
            raise SetupError("This Celery app has an Onceproof already. Import that one.")
        check_settings(app, settings)
        self.app = app
        self._services = services = Services(app, settings)
        self.events = Events(services)
        setattr(app, APP_ATTRIBUTE, services)
        take_over_sending(app, lambda: services.runtime.sender, lambda: services.lost_results)
        take_over_canvases(app)
        helpers.register(app)
        hide_urls()
        add_key_to_records()
        join_beat_and_flower()
        app.steps["worker"].add("onceproof.tasks.bootstep:OnceproofStep")
        for name in PACK_TASKS:
            app.task(name=name, shared=False, Strategy=_UNPACKING)(_pack)
        steps.register(app, lambda: services.runtime.pipelines)
        django_project.attach(lambda: services.settings, self.migrate, services.close)

    @overload
    def task(self, function: "Callable[P, Coroutine[Any, Any, R]]", /) -> "TypedTask[P, R]": ...

    @overload
    def task(self, function: "Callable[P, R]", /) -> "TypedTask[P, R]": ...

    @overload
    def task(self, function: Callable[..., Any], /, **options: Any) -> OnceTask: ...

    @overload
    def task(
        self, /, *, bind: Literal[False] = False, pydantic: Literal[False] = False, **options: Any
    ) -> "Decorator": ...

    @overload
    def task(
        self, /, *, bind: Literal[True], pydantic: Literal[False] = False, **options: Any
    ) -> "BindingDecorator": ...

    # Such as with `pydantic`, where callers may pass and get plain data in place of models.
    @overload
    def task(
        self, function: None = None, /, **options: Any
    ) -> Callable[[Callable[..., Any]], OnceTask]: ...

    def task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Like `app.task`, for a task whose effect is applied once for each key."""

        def decorate(function: Callable[..., Any]) -> Any:
            base = _guarded(options.get("base") or self.app.Task)
            name = options.get("name") or self.app.gen_task_name(
                function.__name__, function.__module__
            )
            # Celery makes the task later; a mistake should be reported on the line that holds it.
            define(name, function, base, options, is_method=bool(options.get("bind")))
            return self.app.task(**{"shared": False, **options, "base": base})(function)

        if function is not None and not callable(function):
            raise SetupError(f"@once.task takes keywords. Write @once.task(key={function!r}).")
        return decorate if function is None else decorate(function)

    def pipeline(
        self,
        name: str,
        workers: "Sequence[Worker]",
        verifier: "Verifier",
        *,
        planner: "Planner | None" = None,
        rules: "Sequence[Rule]" = (),
        effect: str = "at_most_once",
        max_runs: int = 1,
        queue: str | None = None,
        review_timeout: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Defines work that is done only when the verifier's checks, and the rules, pass."""
        from ..jobs.pipelines.pipeline import of_functions

        pipeline = of_functions(
            name,
            workers=workers,
            verifier=verifier,
            planner=planner,
            rules=rules,
            effect=effect,
            max_runs=max_runs,
            queue=queue,
            review_timeout=review_timeout,
            timeout=timeout,
        )
        self._services.pipelines.add(pipeline)

    def migrate(self) -> None:
        """Creates or upgrades the tables. Any number of processes may call it at once."""
        self._runtime.migrate()

    def enqueue(self, signature: Any, key: str | None = None, session: object = None) -> Operation:
        """Records an operation and its message, in the transaction of `session` if one is given.

        Returns the operation, new or existing. With `key`, the sender needs no task code.
        """
        return self._runtime.enqueue(signature, key, session)

    async def enqueue_async(
        self, signature: Any, key: str | None = None, session: object = None
    ) -> Operation:
        """`enqueue` for a coroutine, whose `session` is an `AsyncSession` or `AsyncConnection`."""
        if session is None:
            return await asyncio.to_thread(self.enqueue, signature, key)
        sender = await self._services.async_sender()
        return await sender.enqueue(signature, key, session)

    def enqueue_many(
        self,
        signatures: Iterable[Any],
        session: object = None,
        *,
        group: str | None = None,
        then: Any = None,
    ) -> list[Operation]:
        """Like `enqueue` for a batch: all of it, or nothing.

        The operations join `group`. `then` closes it, and runs with the counts when all have ended.
        """
        runtime = self._runtime
        most = runtime.settings.max_batch
        if isinstance(signatures, dict) or not isinstance(signatures, Iterable):
            raise InvalidCall("enqueue_many takes a list of signatures.")
        given = list(islice(signatures, most + 1))
        if len(given) > most:
            raise InvalidCall(
                f"A batch may hold {most} operations. Split it, or raise the max_batch setting."
            )
        batch = runtime.composer.submissions(given)
        if group is None and then is None:
            return runtime.enqueuer.enqueue_many(runtime.database.on(session), batch)
        return runtime.grouper.enqueue_many(runtime.database.on(session), batch, group, then)

    def publish(self, signature: Any, session: object = None) -> None:
        """Hands a plain task or a canvas to the broker after the commit, at least once."""
        runtime = self._runtime
        runtime.canvases.publish(runtime.database.on(session), signature)

    @property
    def operations(self) -> "Operations":
        return cast("Operations", self._of_the_runtime("operations"))

    @property
    def groups(self) -> "Groups":
        return cast("Groups", self._of_the_runtime("groups"))

    @property
    def reviews(self) -> "Reviews":
        return cast("Reviews", self._of_the_runtime("reviews"))

    @property
    def todos(self) -> "Todos":
        return cast("Todos", self._of_the_runtime("todos"))

    def _of_the_runtime(self, name: str) -> object:
        """One that a module has kept must follow a test into its isolation."""
        return Proxy(lambda: getattr(self._runtime, name))

    @property
    def _runtime(self) -> "Runtime":
        return self._services.runtime


@cache
def _guarded(base: type) -> type:
    return (
        base
        if issubclass(base, OnceTask)
        else type("OnceTask", (OnceTask, base), {"abstract": True})
    )


def _pack(*_: object) -> None:
    raise SetupError("Only a worker can open a pack.")
