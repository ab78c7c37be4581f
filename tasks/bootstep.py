"""Runs the relay, the sweeper and the supervisor inside every Celery worker."""

import logging
from functools import wraps
from typing import Any

from celery import bootsteps, signals
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

from ..jobs.errors import OnceproofError
from ..jobs.loops import Loop
from ..jobs.outbox.listener import Listener
from ..jobs.outbox.pump import Pump
from ..jobs.sweeper import Sweeper
from ..models.connections import Server
from . import remote  # noqa: F401 - adds `celery inspect onceproof`
from .envelope import KEY_HEADER, RECORDED_HEADER
from .names import APP_ATTRIBUTE
from .once_task import onceproof_of
from .request import GuardedRequest
from .supervisor import Supervisor

logger = logging.getLogger("onceproof")


class OnceproofStep(bootsteps.StartStopStep):
    label = "Onceproof"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        try:
            self._runtime = runtime = onceproof_of(worker.app)._runtime
            runtime.check_worker()
            settings = runtime.settings
            server = Server(settings.listen_url) if settings.listen_url else runtime.database.server
        except OnceproofError as error:
            raise SystemExit(f"Onceproof cannot start. {error}") from None
        self._broker, relay = runtime.new_relay(worker.hostname)
        self._listener = Listener(server, settings.schema_name)
        self._sweeper = Sweeper(runtime.chores(worker.hostname))
        retry_after = min(settings.lease_ttl / 4, 1.0)
        self._loops = [
            Loop("relay", Pump(relay, self._listener).run_once, retry_after),
            Loop("sweeper", self._sweeper.run_once, retry_after),
        ]
        self._supervisor = Supervisor(runtime.database, runtime.leases, runtime.new_recovery())
        worker.onceproof = self

    def start(self, worker: Any) -> None:
        self._runtime.supervisor = self._supervisor
        signals.worker_shutdown.connect(self._finish, sender=worker)
        for loop in (*self._loops, *self._supervisor.loops):
            loop.start()

    def stop(self, worker: Any) -> None:
        # The supervisor goes on: a warm shutdown has yet to wait for the running tasks.
        for loop in self._loops:
            loop.stop(wait=0.2)

    terminate = stop

    def report(self) -> dict[str, Any]:
        """How each loop is doing."""
        loops = (*self._loops, *self._supervisor.loops)
        return {
            **{loop.health.name: loop.health.report() for loop in loops},
            **self._sweeper.report(),
        }

    def _finish(self, **_: Any) -> None:
        self._supervisor.finish()
        self._runtime.supervisor = None
        self._runtime.flush()


def _supervisor_of(app: Any) -> Supervisor | None:
    once = getattr(app, APP_ATTRIBUTE, None)
    supervisor: Supervisor | None = once and once._runtime.supervisor
    return supervisor


@signals.worker_process_shutdown.connect(weak=False)
def _flush_before_exit(**_: Any) -> None:
    from celery import current_app

    if once := getattr(current_app, APP_ATTRIBUTE, None):
        once._runtime.flush()


@signals.task_received.connect(weak=False)
def _refuse_operations_for_unguarded_tasks(request: Any, **_: Any) -> None:
    """A plain task leaves no receipt, so the relay would have it run again and again."""
    headers = request.request_dict
    if isinstance(request, GuardedRequest) or headers.get(RECORDED_HEADER) != request.id:
        return
    if supervisor := _supervisor_of(request.app):
        reason = (
            f"{request.type} has no guard. Define it with @once.task, then retry this operation."
        )
        logger.error("%r was not run: %s", headers[KEY_HEADER], reason)
        request._already_revoked = True  # Celery's own way to drop it
        request.acknowledge()
        state.task_ready(request)
        supervisor.report_unguarded(headers[KEY_HEADER], request.id, reason)


def _also_in_postgres(revoke: Any) -> Any:
    @wraps(revoke)
    def revoke_durably(panel: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        if supervisor := _supervisor_of(panel.app):
            supervisor.report_revoked([str(one) for one in maybe_list(task_id) or ()])
        return revoke(panel, task_id, *args, **kwargs)

    return revoke_durably


# Celery sends no signal for a revoke until the message arrives, which may be days later.
Panel.data["revoke"] = _also_in_postgres(Panel.data["revoke"])
Panel.data["terminate"] = _also_in_postgres(Panel.data["terminate"])
