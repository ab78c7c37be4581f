"""Wires the layers together for one app. Made on first use, and opens no connection by itself."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..config.per_process import PerProcess
from ..config.settings import Settings
from ..jobs import reviews
from ..jobs.admin.operations import Operations
from ..jobs.admin.overview import Overview
from ..jobs.admin.retention import Retention
from ..jobs.admin.secret_arguments import SecretArguments
from ..jobs.admin.summarising import summarise
from ..jobs.base.codec import Receipts
from ..jobs.base.sweeper import Chore
from ..jobs.definitions.keys import first_generation
from ..jobs.definitions.policy import Effect
from ..jobs.definitions.task import Definition
from ..jobs.errors import SetupError
from ..jobs.events import EventLog, Subscribers, Upkeep
from ..jobs.execution.attempt import Attempts
from ..jobs.execution.guard import Guard
from ..jobs.flow import pacing
from ..jobs.groups import Grouper, Groups
from ..jobs.joins.firing import Firing, Handler
from ..jobs.liveness.leases import Leases
from ..jobs.liveness.recovery import Recovery
from ..jobs.liveness.stranded import Stranded
from ..jobs.operations import approval
from ..jobs.operations.outcomes import Outcome, outcomes_of
from ..jobs.operations.replies import Replies
from ..jobs.outbox.enqueue import Enqueuer, Submission
from ..jobs.outbox.relay import Relay
from ..jobs.outbox.sent_calls import SentCalls
from ..jobs.outbox.stand_in import StandIn
from ..jobs.pipelines.flow import plan_review
from ..jobs.pipelines.registry import Registry
from ..jobs.snapshots import Operation
from ..models import sequences
from ..models.joins import GROUP
from ..models.postgres.database import Database
from ..models.postgres.statement import Executor
from . import django_project
from .canvases import checks, chords
from .canvases.canvases import Canvases
from .canvases.chord_endings import ChordEndings
from .canvases.replaced_members import ReplacedMembers
from .canvases.reports import Reports
from .messages import redis_client, secret_parameters
from .messages.erasure import CeleryCopies
from .messages.serialisation import KombuCodec
from .patches import required
from .pipelines.wiring import Pipelines
from .sending.compose import Composer
from .sending.publisher import KombuBroker
from .sending.sender import Sender
from .sending.thens import SignatureThens
from .task import OnceTask, definition_named, definition_of
from .worker import absorbed, coroutines
from .worker.calls import Calls


class Runtime:
    def __init__(self, app: Any, settings: Settings, codec: KombuCodec, registry: Registry) -> None:
        self.app = app
        self.app_name = app.main or "<your app>"
        self.settings = settings
        self.codec = codec
        self.django = django_project.database(settings)
        self.database = database = self.django or _own_database(settings)
        self.receipts = Receipts(codec, settings.max_result_bytes)
        self.replies = Replies(database, self.receipts, self.app_name)
        self.composer = Composer(app, codec, partial(checks.check_links, app))
        self.enqueuer = Enqueuer(self.receipts, self.replies, self.generation)
        sent_calls = SentCalls(self.receipts, self.replies, self.generation)
        self.sender = Sender(
            app, self.composer, sent_calls, self.by_itself, self.publish_if_no_worker
        )
        self.leases = Leases(
            partial(redis_client.connect, app, settings),
            redis_client.key_prefix(app, settings),
            settings.lease_ttl,
            self.generation,
        )
        begin = django_project.shared_transactions(self.django) if self.django else None
        self.guard = Guard(
            Attempts(database, self.receipts, begin),
            self.leases,
            self.replies,
            self.generation,
            self.definition_of,
        )
        self.guard.attempts.recorder.on_absorbed = partial(absorbed.announce, app)
        stored_chords = chords.Chords(app, codec, self.receipts)
        self.canvases = Canvases(app, codec, self.sender, stored_chords, self.by_itself)
        self.chord_endings = ChordEndings(self.canvases, stored_chords, self.replies)
        self.reports = Reports(self.canvases, self.chord_endings, codec)
        coroutines.attach(has_django=self.django is not None)
        self.calls = Calls(self.guard, self.composer, self.canvases, self.chord_endings)
        self.retention = Retention(database, CeleryCopies(app, codec))
        self.operations = Operations(
            database,
            self.receipts,
            settings.max_page,
            self.retention,
            self.task_names,
            settings.lease_ttl,
        )
        self._secrets = SecretArguments(database, self._secret_layouts)
        self.overview = Overview(
            database, self.receipts, settings.max_page, settings.lease_ttl, self._secrets
        )
        self.pipelines = Pipelines(app, settings, database, self.canvases, registry, self.retention)
        self.review_kinds: dict[str, reviews.Subjects] = {
            approval.KIND: approval.ReviewedOperations(),
            plan_review.KIND: self.pipelines.plans,
        }
        self.reviews = reviews.Reviews(database, self.review_kinds, settings.max_page)
        self.events = EventLog(database, settings.max_page)
        self.subscribers = Subscribers(
            database, self.events, self.enqueuer, self._call_for_event, self._is_guarded
        )
        self._stand_in = PerProcess(lambda: StandIn(database, lambda: self.new_relay("sender")[1]))
        self.todos = self.pipelines.todos
        self.groups = Groups(database)
        self.replaced_members = ReplacedMembers(self.canvases, self.replies)
        thens = SignatureThens(app, codec, self.composer)
        self.grouper = Grouper(self.enqueuer, thens, self.replaced_members.follow)
        self.join_kinds: dict[str, Handler] = {
            GROUP: self.grouper.handler,
            chords.KIND: self.chord_endings.handler,
        }

    def generation(self) -> int:
        """Of this installation's new operations. It also keeps its leases apart."""
        return first_generation(self.settings.namespace or self.database.verify())

    def migrate(self) -> None:
        from ..jobs.admin.migrate import migrate

        migrate(self.database)

    def call(self, task: OnceTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.django is None:
            return self.calls.handle(task, args, kwargs)
        with self.django.guarding(definition_of(task).policy.effect is Effect.TRANSACTIONAL):
            return self.calls.handle(task, args, kwargs)

    def by_itself(self) -> AbstractContextManager[Executor]:
        """The database, outside any transaction that the application has open."""
        return self.django.by_itself() if self.django else nullcontext(self.database)

    def outcomes(self, task_ids: Sequence[str]) -> dict[str, Outcome]:
        with self.by_itself() as database:
            return outcomes_of(database, self.replies, task_ids)

    def enqueue(self, signature: Any, key: str | None = None, session: object = None) -> Operation:
        submission = self.composer.submission(signature, key)
        return self.enqueuer.enqueue(self.database.on(session), submission)

    def publish_if_no_worker(self, queues: Collection[str | None] = ()) -> None:
        self._stand_in.get().publish_if_no_worker(queues)

    def check_worker(self) -> None:
        """Refuses what a worker could never work with."""
        required.check()
        redis_client.lease_url(self.app, self.settings)
        self.pipelines.registry.all()

    def new_relay(
        self, worker: str, lead: float = pacing.LEAD, *, packs: bool = False
    ) -> tuple[KombuBroker, Relay]:
        broker = self.new_broker()
        return broker, Relay(
            self.database,
            broker,
            self.settings.lease_ttl,
            worker,
            self.definition_of,
            self.receipts,
            lead,
            packs=packs,
        )

    def definition_of(self, name: str) -> Definition | None:
        return definition_named(self.app, name)

    def task_names(self) -> dict[str, str]:
        """Of the guarded tasks, by each name that they answer to."""
        found = {name: self.definition_of(name) for name in self.app.tasks}
        return {name: definition.name for name, definition in found.items() if definition}

    def new_recovery(self) -> Recovery:
        return Recovery(self.database, self.leases)

    def new_firing(self) -> Firing:
        return Firing(self.database, self.join_kinds)

    def chores(self, worker: str) -> list[Chore]:
        """What the sweeper does. The periods keep an idle worker under five statements a second."""
        often = min(self.settings.lease_ttl / 4, 1.0)
        seldom = min(self.settings.lease_ttl / 3, 5.0)
        upkeep = Upkeep(self.database, self.subscribers, self.app_name, 2 * self.settings.lease_ttl)
        return [
            Chore("recovery", often, self.new_recovery().run_once),
            Chore("sequences", seldom, partial(sequences.catch_up, self.database)),
            Chore("subscriptions", seldom, upkeep.run_once),
            Chore(
                "events", often if self.subscribers.declared else seldom, self.subscribers.run_once
            ),
            Chore(
                "review expiry",
                seldom,
                partial(reviews.expire_overdue, self.database, self.review_kinds),
            ),
            Chore("search and charts", 2 * seldom, partial(summarise, self.database)),
            Chore("joins", seldom, self.new_firing().run_once),
            self._secrets.chore(),
            Chore("stranded operations", seldom, Stranded(self.database, worker, seldom).run_once),
            *self.retention.chores(worker, self.settings.prune_after),
            *self.pipelines.chores(seldom),
        ]

    def flush(self) -> None:
        if heartbeats := self.guard.heartbeats.peek():
            heartbeats.flush()

    def close(self) -> None:
        """Ends this process's threads and connections. They come back on the next use."""
        if heartbeats := self.guard.heartbeats.forget():
            heartbeats.stop()
        if stand_in := self._stand_in.forget():
            stand_in.close()
        self.leases.close()
        self.database.close()

    def new_broker(self) -> KombuBroker:
        return KombuBroker(self.app, self.codec, f"onceproof:{self.settings.schema_name}:epoch")

    def _secret_layouts(self) -> dict[str, str]:
        tasks = self.app.tasks.items()
        return {
            name: secret_parameters.layout(task) for name, task in tasks if self._is_guarded(name)
        }

    def _is_guarded(self, name: str) -> bool:
        return self.definition_of(name) is not None

    def _call_for_event(self, name: str, event: dict[str, Any]) -> Submission:
        task = self.app.tasks[name]
        key = None if definition_of(task).has_key else f"event:{event['cursor']}:{name}"
        return self.composer.submission(task.s(event), key)


def _own_database(settings: Settings) -> Database:
    if settings.database_url is None:
        raise SetupError(
            "Onceproof needs Postgres. Pass database_url= to Onceproof(), or set "
            "onceproof_database_url in Celery's configuration, or ONCEPROOF_DATABASE_URL."
        )
    return Database(settings.database_url, settings.schema_name, settings.pool_size)
