"""A transactional body's session, for a coroutine: the same transaction, with no blocked loop.

SQLAlchemy's `AsyncSession` runs the session in a greenlet, from which each statement is awaited.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import psycopg
from sqlalchemy import exc, util

from ..coroutines.event_loop import running_loop
from ..coroutines.threads import to_its_end
from ..errors import SetupError


class OffLoopCursor(psycopg.Cursor[Any]):
    """On the loop, a wait for a row's lock would also stop the job that holds it."""

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._off_the_loop(partial(super().execute, *args, **kwargs))

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        return self._off_the_loop(partial(super().executemany, *args, **kwargs))

    def _off_the_loop(self, statement: Callable[[], Any]) -> Any:
        if running_loop() is None:
            return statement()
        wait = getattr(util, "await_", None) or util.await_only  # its name before 2.1
        awaited = self._awaited(statement)
        try:
            return wait(awaited)
        except (exc.MissingGreenlet, ImportError):
            awaited.close()
            raise SetupError(
                "A coroutine used the session without await, which would block the event loop. "
                "Write `await op.async_session.execute(...)`, and load relationships eagerly."
            ) from None

    async def _awaited(self, statement: Callable[[], Any]) -> Any:
        loop, cancels = running_loop(), []
        assert loop is not None
        outcome = await to_its_end(
            statement, lambda: cancels.append(loop.guard_threads.submit(self._cancel))
        )
        if cancels:
            outcome.exception()
            await to_its_end(lambda: [each.result() for each in cancels], lambda: None)
            raise asyncio.CancelledError
        return outcome.result()

    def _cancel(self) -> None:
        with suppress(psycopg.Error):
            self.connection.cancel_safe()


def async_session_of(session: Any) -> Any:
    if find_spec("greenlet") is None:
        raise SetupError("async_session needs greenlet. Install it: pip install greenlet")
    return _async_session_class()(sync_session_class=lambda **_: session)


@cache
def _async_session_class() -> Any:
    from sqlalchemy.ext.asyncio import AsyncSession

    class BodyAsyncSession(AsyncSession):
        async def __aexit__(self, kind: Any, *_: Any) -> None:
            if kind is not None:
                await self.rollback()

        async def stream(self, *_: Any, **__: Any) -> Any:
            raise SetupError("async_session cannot stream. Use execute(), a page at a time.")

    return BodyAsyncSession
