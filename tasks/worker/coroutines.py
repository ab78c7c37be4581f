"""What a coroutine gets from the Celery thread that waits for it."""

import logging
import os
import time

from billiard import current_process
from celery import current_task
from celery.exceptions import SoftTimeLimitExceeded
from celery.platforms import EX_FAILURE

from ...jobs.coroutines.host import Host, Limit
from ...jobs.coroutines.scope import Force, Interrupted
from ..patches.thread_state import carry_over
from ..task import running_bodies
from .pool_watch import PoolWatch

logger = logging.getLogger("onceproof")


def attach(*, has_django: bool) -> None:
    Host.limits, Host.when_stuck = _time_limits, _end_a_pool_process
    Host.carry_over.add(_carry_over)
    if has_django:
        from . import django_threads

        Host.around_coroutine = django_threads.around_coroutine
        Host.around_thread = django_threads.around_thread
        Host.carry_over.add(django_threads.carry_over)


def _carry_over() -> None:
    carry_over(task for task, _, _ in running_bodies())


def _time_limits() -> list[Limit]:
    """For the threads and solo pools, in which Celery enforces none."""
    now = time.monotonic()
    body = next(iter(running_bodies()), None)
    if body is None and not current_task:
        return []
    task, request, began = body or (current_task, current_task.request, now)
    pool_watch = PoolWatch.of(task.app)
    if pool_watch is None or pool_watch.pool_has_processes:
        return []
    worker = pool_watch.holdings.consumer.controller
    hard, soft = request.timelimit or (None, None)
    limits = []
    soft = soft or task.soft_time_limit or worker.soft_time_limit
    if soft and began + float(soft) > now:  # it strikes once, so that a body can clean up
        limits.append(Limit(began + float(soft), SoftTimeLimitExceeded(), Force.SOFT))
    if hard := hard or task.time_limit or worker.time_limit:
        reason = Interrupted(f"it passed its time limit of {float(hard):g} s")
        limits.append(Limit(began + float(hard), reason, Force.HARD))
    return limits


def _end_a_pool_process() -> None:
    """Its worker gives the attempt up once it is gone, and starts another."""
    if getattr(current_process(), "index", None) is not None:
        logger.error("An async task blocks its event loop or a thread, so its process is ended.")
        os._exit(EX_FAILURE)
