"""Points an app's Onceproof at a schema and a broker that belong to one test."""

import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from ...jobs.definitions.options import is_duration
from ...jobs.errors import InvalidCall, SetupError
from ...jobs.snapshots import Operation
from ..app import Onceproof
from ..messages import redis_client
from ..names import APP_ATTRIBUTE
from ..patches.isolation import active_apps
from ..runtime import Runtime
from ..services import Services, services_of
from .broker import captured_messages, separate_results
from .schemas import is_inside_atomic, temporary_schema
from .servers import database_url, server_settings
from .worker import InlineWorker

# At most one: the captured messages belong to the process.
_workers: list[InlineWorker] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class Isolation:
    """Where a test's operations are, for an engine or a query of its own."""

    database_url: str = field(repr=False)
    schema: str


@contextmanager
def isolated(once: Onceproof | None = None, /, **settings: Any) -> Iterator[Isolation]:
    """Gives `once` an empty schema, and a broker that only `drain()` reads, for one block.

    `settings` overrule the app's. A server that nobody names, or that is given as None, is private.
    """
    if not isinstance(once, Onceproof | None):
        raise InvalidCall(f"isolated() takes your Onceproof, not a {type(once).__name__}.")
    services = _the_only_onceproof() if once is None else services_of(once.app)
    if _workers:
        raise SetupError("isolated() is in force already, perhaps through a fixture. Use that one.")
    if "schema" in settings:
        raise InvalidCall("isolated() drops its schema afterwards, so it names the schema itself.")
    schema = f"onceproof_test_{secrets.token_hex(6)}"
    private = server_settings(services, settings)
    with ExitStack() as stack:
        # The clean-up of worktrees would take those of the real workspace for orphans.
        workspace = stack.enter_context(tempfile.TemporaryDirectory(prefix="onceproof-"))
        chosen = {"workspace": workspace, **settings, **private, "schema": schema}
        sent = stack.enter_context(captured_messages(services.app))
        runtime = stack.enter_context(_fresh_runtime(services, chosen))
        redis_url = redis_client.lease_url(services.app, runtime.settings)
        stack.enter_context(
            separate_results(
                services.app, f"{schema}:", redis_url, is_apps_own="lease_url" not in chosen
            )
        )
        stack.enter_context(temporary_schema(runtime))
        _workers.append(InlineWorker(runtime, sent))
        stack.callback(lambda: _workers.pop().close())
        yield Isolation(database_url=database_url(runtime.settings), schema=schema)


def drain(*, seconds: float | None = None) -> list[Operation]:
    """Runs all that was sent, and all that follows from it, skipping the waits in between.

    With `seconds`, exactly that much time passes, and what is due later stays where it is.
    Returns the operations that are new, changed or replayed since the last call, oldest first.
    """
    __tracebackhide__ = True
    if seconds is not None and not is_duration(seconds):
        raise InvalidCall(f"`seconds` must be a number, 0 or more; not {seconds!r}.")
    return current_worker().drain(seconds)


def current_worker() -> InlineWorker:
    if not _workers:
        raise SetupError(
            "This needs an isolated Onceproof. Give the test the onceproof_isolation fixture, "
            "or run it inside `with onceproof.testing.isolated():`."
        )
    if is_inside_atomic():
        raise SetupError("No worker could see into this atomic() block. Drain after it has ended.")
    return _workers[0]


def _the_only_onceproof() -> Services:
    found: list[Services] = [
        each for app in active_apps() if (each := vars(app).get(APP_ATTRIBUTE))
    ]
    if not found:
        raise SetupError(
            "No Onceproof has been made yet. Import your Celery app in conftest.py or in the test."
        )
    if len(found) > 1:
        names = ", ".join(sorted(repr(each.app.main) for each in found))
        raise SetupError(
            f"The apps {names} each have an Onceproof. Choose one with isolated(once); "
            "under pytest, in an onceproof_isolation fixture of your own."
        )
    return found[0]


@contextmanager
def _fresh_runtime(services: Services, settings: Mapping[str, Any]) -> Iterator[Runtime]:
    pipelines = services.pipelines.in_code
    with patch.multiple(
        services,
        keywords={**services.keywords, **settings},
        made={},
        subscriptions=list(services.subscriptions),
    ):
        for pipeline in pipelines.values():
            services.pipelines.add(pipeline)
        with closing(services.runtime) as runtime:
            yield runtime
