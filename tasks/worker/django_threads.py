"""Django keeps connections for each thread, and an async job has threads that Celery never sees."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.db import connections

from ...models.postgres.django.database import is_from_test_case

# A test case never commits, so only its own connections see its rows. Steps take turns on them.
_of_the_test: ContextVar[tuple[list[Any], Any]] = ContextVar(
    "onceproof_test_connections", default=([], None)
)


def carry_over() -> None:
    in_use = connections.all(initialized_only=True) if settings.configured else ()
    if held := [each for each in in_use if any(map(is_from_test_case, each.atomic_blocks))]:
        _of_the_test.set((held, threading.Lock()))


@contextmanager
def around_thread() -> Iterator[None]:
    with _of_the_test.get()[1] or nullcontext():
        _borrow()
        try:
            yield
        finally:
            _let_go()


@asynccontextmanager
async def around_coroutine() -> AsyncIterator[None]:
    """As for a request: the async ORM gets one thread and connection, which end with the job."""
    async with ThreadSensitiveContext():
        try:
            if _of_the_test.get()[0]:
                await sync_to_async(_borrow)()
            yield
        finally:
            await sync_to_async(_let_go)()


def _borrow() -> None:
    for connection in _of_the_test.get()[0]:
        connection.inc_thread_sharing()
        connections[connection.alias] = connection


def _let_go() -> None:
    """Celery closes only its own thread's connections. These would outlive a failover."""
    with suppress(Exception):  # the work has its outcome
        for connection in _of_the_test.get()[0]:
            del connections[connection.alias]
            connection.dec_thread_sharing()
        connections.close_all()
