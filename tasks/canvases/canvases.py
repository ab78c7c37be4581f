"""Records canvases whole, and plans the followers and errbacks of a task."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from celery import Signature

from ...jobs.base.text import describe
from ...jobs.errors import OnceproofError, OutboxUnavailable, Unavailable, WrongArguments
from ...models.postgres.connections import Interrupted
from ...models.postgres.statement import Executor
from ..messages.serialisation import KombuCodec
from ..patches.backend_hooks import check_reachable
from ..patches.canvas import bind
from ..patches.tasks import is_on_celerys_behalf
from ..sending import signatures
from ..sending.sender import Sender
from . import casualties, checks, errbacks, trees
from .chords import Chords
from .plan import Plan

logger = logging.getLogger("onceproof")


class Canvases:
    def __init__(
        self,
        app: Any,
        codec: KombuCodec,
        sender: Sender,
        chords: Chords,
        own_commit: Callable[[], AbstractContextManager[Executor]],
    ) -> None:
        self.app = app
        self._chords = chords
        self.own_commit = own_commit
        self._codec = codec
        self._sender = sender

    def new_plan(self) -> Plan:
        return Plan(self._sender, self._chords.adopt)

    def checked(self, canvas: Any) -> Any:
        """A copy, since Celery leaves ids in what it sends, and the next send needs new ones."""
        self._codec.check_canvas(canvas)
        copy = trees.copied(canvas)
        checks.check_later_steps(self.app, copy)
        return copy

    def send(self, theirs: Any, canvas: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """In place of `theirs`, which is Celery's `apply_async`."""
        if self._sender.is_for_another_broker(options):
            return theirs(canvas, *args, **options)
        plan = self.new_plan()
        try:
            copy = self.checked(canvas)
            checks.check_links(self.app, options)
            if len(args) > 1 and isinstance(args[1], Mapping) and "body" in args[1]:
                given = [args[0], {**args[1], "body": trees.copied(args[1]["body"])}, *args[2:]]
            else:
                given = list(args)
            with _refusing_misfits(), plan.expanding(self.app.backend):
                result = theirs(copy, *given, **options)
            plan.prepare_backend()
            self._commit_alone(plan)
        except OnceproofError as error:
            if not is_on_celerys_behalf(is_in_a_signature=True):
                raise
            # Raising would fail the plain task before it.
            logger.warning("A canvas is sent piece by piece: %s", describe(error))
            return theirs(canvas, *args, **options)
        plan.announce()
        with suppress(Exception):  # the result backend is away, and the canvas is safe
            if plan.subscriptions:
                check_reachable(self.app.backend)
            for subscribe in plan.subscriptions:
                subscribe()
        return result

    def publish(self, executor: Executor, signature: Any) -> None:
        if not (isinstance(signature, Signature) and signature.get("subtask_type")):
            signatures.single(signature)
        copy, plan = self.checked(signature), self.new_plan()
        with _refusing_misfits(), plan.expanding(self.app.backend):
            self.bound(copy).apply_async()
        plan.prepare_backend()
        plan.commit(executor)
        plan.tell_tracers()

    def bound(self, canvas: Any) -> Any:
        """As a signature whose every part is sent by this app, whichever is the current one."""
        signature = self.app.signature(trees.copied(canvas))
        for part in trees.walk(signature):
            if isinstance(part, Signature):
                bind(part, self.app)
        return signature

    def add(self, plan: Plan, canvas: Any, result: Any, **options: Any) -> None:
        """Plans a follower. One that cannot be sent fails by itself, as if it had been run."""
        route = options.pop("failing_in", None)
        try:
            checks.check_result(canvas, result)
            with plan.expanding(self.app.backend):
                self.bound(canvas).apply_async((result,), **options)
        except Unavailable:
            raise
        except Exception as error:
            self.add_unsent(plan, canvas, options.get("chain"), error, route)

    def add_unsent(
        self, plan: Plan, canvas: Any, chain: Any, error: Exception, route: Any = None
    ) -> None:
        """Fails a follower, and the rest of its chain."""
        logger.error("%s cannot be sent: %s", canvas["task"], describe(error))
        options = trees.options_of(canvas)
        whole = {**canvas, "options": {**options, "chain": chain or options.get("chain")}}
        casualties.add(self.app, plan, whole, error, None, route or errbacks.here(self.app))

    def add_errbacks(self, plan: Plan, given: Any, failure: Sequence[Any], key: str | None) -> None:
        for errback in trees.listed(given):
            try:
                with plan.expanding(self.app.backend):
                    errbacks.send(self.app, self.bound(errback), failure, key)
            except Unavailable:
                raise
            except Exception as error:
                logger.error("An errback of %s cannot be sent: %s", failure[0].id, describe(error))

    def _commit_alone(self, plan: Plan) -> None:
        is_in_doubt = False
        try:
            with self.own_commit() as database:
                try:
                    plan.commit(database)
                except Interrupted:
                    is_in_doubt = True
                    plan.commit(database)
        except Unavailable as error:
            fate = "was sent whole, or not at all" if is_in_doubt else "was not sent"
            raise OutboxUnavailable(f"The canvas {fate}. {error}") from None


@contextmanager
def _refusing_misfits() -> Iterator[None]:
    """For a plain member too, which Celery refuses with a bare `TypeError`."""
    try:
        yield
    except TypeError as error:
        raise WrongArguments(f"Nothing was sent: {error}") from None
