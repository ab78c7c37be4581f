"""Runs the relay, the sweeper and the pool watch inside every Celery worker."""

from importlib import import_module
from typing import Any

from celery import bootsteps, current_app, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from kombu.utils.compat import detect_environment

from ..jobs.base.forks import fork_barrier
from ..jobs.base.loops import Loop
from ..jobs.base.sweeper import Sweeper
from ..jobs.errors import OnceproofError
from ..jobs.liveness import served_queues
from ..jobs.outbox.listener import Listener
from ..jobs.outbox.relay_loop import RelayLoop
from ..models.postgres.connections import Server
from . import inspect_command  # noqa: F401 - it adds `celery inspect onceproof`
from .messages import failover
from .names import APP_ATTRIBUTE
from .packs.watch import Packs
from .patches.consumer import consumed_queues
from .services import services_of
from .worker import consumer, refusals
from .worker.holdings import Holdings
from .worker.pool_watch import PoolWatch

# Imported before the first fork, or each new child would import them inside its first attempt.
_NEEDED_BY_CHILDREN = ("sqlalchemy.orm", "sqlalchemy.dialects.postgresql.psycopg")


class OnceproofStep(bootsteps.StartStopStep):
    label = "Onceproof"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        try:
            self._runtime = runtime = services_of(worker.app).runtime
            runtime.check_worker()
            settings = runtime.settings
            refusals.check_pool(worker.pool_cls)
            refusals.check_servers(worker.app, settings, runtime.database.server)
            server = Server(settings.listen_url) if settings.listen_url else runtime.database.server
        except OnceproofError as error:
            raise SystemExit(f"Onceproof cannot start. {error}") from None
        self._broker, relay = runtime.new_relay(worker.hostname, packs=True)
        self._holdings = Holdings(runtime.database, worker, settings.lease_ttl)
        self._listener = _RestingListener(server, settings.schema_name)
        chores = runtime.chores(worker.hostname)
        chores.append(
            served_queues.announcing(
                runtime.database,
                worker.hostname,
                lambda: consumed_queues(worker.consumer),
                settings.lease_ttl,
            )
        )
        # A dead worker's jobs must not wait behind a slow chore.
        self._recovery = Sweeper([chore for chore in chores if chore.name == "recovery"])
        self._sweeper = Sweeper([chore for chore in chores if chore.name != "recovery"])
        retry_after = min(settings.lease_ttl / 4, 1.0)
        firing = runtime.new_firing()
        joins = Loop("join watch", lambda: firing.watch(self._listener.is_listening), retry_after)
        self._listener.on_joins = joins.wake
        self._loops = [
            joins,
            Loop("relay", RelayLoop(relay, self._listener).run_once, retry_after, self._disconnect),
            Loop("recovery", self._recovery.run_once, retry_after),
            Loop("sweeper", self._sweeper.run_once, retry_after),
            Loop("holdings", self._holdings.report, retry_after),
        ]
        self._pool_watch = PoolWatch(
            runtime.database,
            runtime.leases,
            runtime.new_recovery(),
            self._holdings,
            pool_has_processes=issubclass(worker.pool_cls, PreforkPool),
        )
        self.packs = Packs(worker, self._pool_watch, runtime.new_broker())
        if self._pool_watch.pool_has_processes:
            for module in _NEEDED_BY_CHILDREN:
                import_module(module)
        worker.onceproof = self

    def start(self, worker: Any) -> None:
        consumer.adapt(worker.consumer)
        failover.follow(worker.consumer)
        if self._pool_watch.pool_has_processes:
            fork_barrier.get().hold_up_forks()
        elif detect_environment() == "gevent":
            self._pool_watch.vouch_for_greenlets()
        signals.worker_shutdown.connect(self._finish, sender=worker)
        self._pool_watch.start(worker.app)
        for loop in (*self._loops, self.packs.loop):
            loop.start()

    def register_with_event_loop(self, _worker: Any, hub: Any) -> None:
        self._holdings.main_loop.watch(hub)

    def stop(self, worker: Any) -> None:
        # The pool watch goes on: a warm shutdown has yet to wait for the running tasks.
        for loop in self._loops:
            loop.stop(wait=0.2)
        self.packs.stop()
        self._holdings.hand_back_unbegun()
        self._runtime.publish_if_no_worker()

    terminate = stop

    def report(self) -> dict[str, Any]:
        """How each loop is doing."""
        loops = (*self._loops, self.packs.loop, *self._pool_watch.loops)
        return {
            **{loop.health.name: loop.health.report() for loop in loops},
            **self._recovery.report(),
            **self._sweeper.report(),
        }

    def _disconnect(self) -> None:
        self._listener.close()
        self._broker.close()

    def _finish(self, **_: Any) -> None:
        self.packs.loop.stop()
        self._pool_watch.finish(self._runtime.app)
        self._runtime.flush()


class _RestingListener(Listener):
    """The relay waits inside its pass, and no fork should wait with it."""

    def wait(self, timeout: float) -> bool:
        with fork_barrier.get().resting():
            return super().wait(timeout)


@signals.worker_process_shutdown.connect(weak=False)
def _flush_before_exit(**_: Any) -> None:
    if services := getattr(current_app, APP_ATTRIBUTE, None):
        services.runtime.flush()
