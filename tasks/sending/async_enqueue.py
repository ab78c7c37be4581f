"""Enqueueing from a coroutine, by the same code as from anywhere else.

SQLAlchemy runs that code in a greenlet, which yields to the event loop at every statement. The few
that need Onceproof's own connections go to a thread.
"""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...jobs.base.codec import Receipts
from ...jobs.errors import SetupError
from ...jobs.operations.replies import Replies
from ...jobs.outbox.enqueue import Enqueuer
from ...jobs.snapshots import Operation
from ...models.postgres.database import Database
from ...models.postgres.sessions import Sessions
from ...models.postgres.statement import Executor, Row, Statement
from .compose import Composer


class AsyncSender:
    def __init__(
        self,
        database: Database,
        receipts: Receipts,
        composer: Composer,
        app_name: str,
        generation: Callable[[], int],
    ) -> None:
        own = _OffTheLoop(database)
        self._composer = composer
        self._sessions = Sessions(own, database.schema)
        self._enqueuer = Enqueuer(receipts, Replies(own, receipts, app_name), generation)

    async def enqueue(self, signature: Any, key: str | None, session: Any) -> Operation:
        operation: Operation = await _runner(session)(self._send, signature, key)
        return operation

    def _send(self, session: object, signature: Any, key: str | None) -> Operation:
        submission = self._composer.submission(signature, key)
        return self._enqueuer.enqueue(self._sessions.executor_for(session), submission)


def _runner(session: Any) -> Any:
    # Importing it takes greenlet, which only those who use it have.
    if kinds := sys.modules.get("sqlalchemy.ext.asyncio"):
        actual = session() if isinstance(session, kinds.async_scoped_session) else session
        if isinstance(actual, kinds.AsyncSession | kinds.AsyncConnection):
            return actual.run_sync
    raise SetupError(
        "enqueue_async takes SQLAlchemy's AsyncSession or AsyncConnection as session=, not this "
        f"{type(session).__name__}. With one that is not async, use once.enqueue()."
    )


class _OffTheLoop:
    """Onceproof's own connections, for code that runs in SQLAlchemy's greenlet."""

    def __init__(self, database: Executor) -> None:
        self._database = database

    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        from sqlalchemy import util

        wait = getattr(util, "await_", None) or util.await_only  # its name before 2.1
        return wait(asyncio.to_thread(self._database.run, statement, **parameters))

    def atomic(self) -> AbstractContextManager[Executor]:
        raise TypeError("A transaction of our own would hold a thread while the loop runs.")
