"""What one app's Onceproof is made of. Each part is made, and imported, when it is first needed."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..config.misspelt import check_names
from ..config.settings import Settings, load_settings
from ..jobs.errors import SetupError
from .messages.serialisation import KombuCodec
from .sending.lost_results import LostResults
from .task import OnceTask, definition_of, host_of

if TYPE_CHECKING:
    from ..jobs.operations.outcomes import Outcome
    from ..jobs.pipelines.registry import Registry
    from .runtime import Runtime
    from .sending.async_enqueue import AsyncSender

T = TypeVar("T")


class Services:
    def __init__(self, app: Any, keywords: Mapping[str, Any]) -> None:
        self.app = app
        self.keywords = keywords
        self.subscriptions: list[tuple[str, Any]] = []
        self.made: dict[str, Any] = {}

    @property
    def settings(self) -> Settings:
        return self._lazily("settings", self._read_settings)

    @property
    def codec(self) -> KombuCodec:
        return self._lazily("codec", lambda: KombuCodec(self.app, self.settings))

    @property
    def pipelines(self) -> "Registry":
        from .pipelines.from_file import new_registry

        return self._lazily("pipelines", lambda: new_registry(lambda: self.settings))

    @property
    def runtime(self) -> "Runtime":
        return self._lazily("runtime", self._new_runtime)

    @property
    def lost_results(self) -> LostResults:
        return self._lazily("results", lambda: LostResults(self._outcomes))

    async def async_sender(self) -> "AsyncSender":
        if "async sender" not in self.made:  # it imports much of the library
            await asyncio.to_thread(self._lazily, "async sender", self._new_async_sender)
        return self._lazily("async sender", self._new_async_sender)

    def call(self, task: OnceTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.runtime.call(task, args, kwargs)

    def replace(self, task: OnceTask, signature: Any, theirs: Callable[[Any], Any]) -> Any:
        from .canvases.replacing import replace

        return replace(self.runtime.canvases, task.request, signature, theirs)

    def subscribe(self, event_type: str, task: Any) -> None:
        # A task that Celery has yet to make is checked later: making it now would finalise the app.
        if getattr(task, "__evaluated__", lambda: True)():
            _subscriber_name(task)
        self.subscriptions.append((event_type, task))
        if runtime := self.made.get("runtime"):
            runtime.subscribers.declare(event_type, _subscriber_name(task))

    def close(self) -> None:
        if runtime := self.made.get("runtime"):
            runtime.close()

    def _read_settings(self) -> Settings:
        settings = load_settings(self.keywords, self.app.conf)
        check_names(settings, self.app.conf)
        return settings

    def _outcomes(self, task_ids: Sequence[str]) -> Mapping[str, "Outcome"]:
        return self.runtime.outcomes(task_ids)

    def _new_runtime(self) -> "Runtime":
        from .runtime import Runtime

        runtime = Runtime(self.app, self.settings, self.codec, self.pipelines)
        for event_type, task in self.subscriptions:
            runtime.subscribers.declare(event_type, _subscriber_name(task))
        return runtime

    def _new_async_sender(self) -> "AsyncSender":
        from .sending.async_enqueue import AsyncSender

        runtime = self.runtime
        return AsyncSender(
            runtime.database,
            runtime.receipts,
            runtime.composer,
            runtime.app_name,
            runtime.generation,
        )

    def _lazily(self, name: str, make: Callable[[], T]) -> T:
        # No lock, which a forked child could inherit held. A thread that loses drops its own.
        made: T = self.made[name] if name in self.made else self.made.setdefault(name, make())
        return made


def services_of(app: Any) -> Services:
    return cast(Services, host_of(app))


def _subscriber_name(task: Any) -> str:
    if not isinstance(task, OnceTask):
        raise SetupError(f"A subscriber must be defined with @once.task, and {task!r} is not.")
    try:
        definition_of(task).bind([{}], {})
    except ValueError:
        raise SetupError(f"The subscriber {task.name} must take one argument, the event.") from None
    return str(task.name)
