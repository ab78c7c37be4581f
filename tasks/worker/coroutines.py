"""What a coroutine gets from the Celery thread that waits for it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from celery import current_task
from celery.exceptions import SoftTimeLimitExceeded

from ...jobs.coroutines.awaiting import Host, Limit
from ...jobs.coroutines.scope import Force, Interrupted
from ..patches.thread_state import carry_over
from .pool_watch import PoolWatch


def attach(*, has_django: bool) -> None:
    Host.carry_over, Host.limits = carry_over, _time_limits
    if has_django:
        Host.around_coroutine, Host.around_thread = _with_a_thread_for_django, _closing_django


@contextmanager
def _closing_django() -> Iterator[None]:
    """Celery closes only its own thread's connections. These would outlive a failover."""
    try:
        yield
    finally:
        _close_connections()


@asynccontextmanager
async def _with_a_thread_for_django() -> AsyncIterator[None]:
    """As for a request: the async ORM gets one thread and connection, which end with the job."""
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    async with ThreadSensitiveContext():  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            await sync_to_async(_close_connections)()


def _close_connections() -> None:
    from django.db import connections

    with suppress(Exception):  # the work has its outcome
        connections.close_all()


def _time_limits() -> list[Limit]:
    """For the threads and solo pools, in which Celery enforces none."""
    task = current_task
    pool_watch = PoolWatch.of(task.app) if task else None
    if pool_watch is None or pool_watch.pool_has_processes:
        return []
    worker = pool_watch.holdings.consumer.controller
    hard, soft = task.request.timelimit or (None, None)
    found = []
    if soft := soft or task.soft_time_limit or worker.soft_time_limit:
        found.append(Limit(float(soft), SoftTimeLimitExceeded(), Force.SOFT))
    if hard := hard or task.time_limit or worker.time_limit:
        reason = Interrupted(f"it passed its time limit of {float(hard):g} s")
        found.append(Limit(float(hard), reason, Force.HARD))
    return found
