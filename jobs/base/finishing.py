"""Runs the work that a function has handed back undone, so that its return proves something."""

import inspect
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from ..coroutines import awaiting
from ..errors import SetupError

MOST_ITEMS = 1_000_000
_SCALARS = frozenset({type(None), str, int, float, bool, bytes})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


def finished(value: Any, is_cancelled: Callable[[], bool] | None = None) -> Any:
    """Awaitables are awaited and iterators become lists, also inside containers.

    What holds neither is the very same object afterwards.
    """
    return _Finisher(is_cancelled).finish(value) if _work_in(value) else value


def _work_in(value: Any) -> list[Any]:
    """Without recursion, since a plain result may be deep or hold itself."""
    waiting, seen, work = [value], {}, []
    while waiting:
        value = waiting.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        if isinstance(value, _CONTAINERS):
            seen[id(value)] = value
            waiting += [part for part in _parts(value) if type(part) not in _SCALARS]
        elif _is_work(value):
            work.append(value)
    return work


def _parts(container: Any) -> Iterable[Any]:
    parts: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return parts


def _is_work(value: Any) -> bool:
    if inspect.isawaitable(value):
        return True
    if not isinstance(value, Iterator | AsyncIterator) or type(value) is itertools.count:
        return False
    # A file, a stream or a database's cursor has only data left, and may be closed or block.
    return not any(hasattr(value, name) for name in ("read", "recv", "fetchone"))


class _Finisher:
    def __init__(self, is_cancelled: Callable[[], bool] | None) -> None:
        self._is_cancelled = is_cancelled
        self._items = 0
        # With the original, so that nothing else gets its id.
        self._met: dict[int, tuple[Any, Any]] = {}

    def finish(self, value: Any) -> Any:
        is_container = isinstance(value, _CONTAINERS)
        if type(value) in _SCALARS or not (is_container or _is_work(value)):
            return value
        if id(value) not in self._met:
            self._met[id(value)] = value, value
            self._met[id(value)] = value, self._rebuilt(value) if is_container else self._do(value)
        return self._met[id(value)][1]

    def _do(self, work: Any) -> Any:
        if inspect.isawaitable(work):
            return self.finish(awaiting.wait(work, _work_in, self._is_cancelled))
        if isinstance(work, AsyncIterator):
            return self.finish(awaiting.wait(self._listed(work), _work_in, self._is_cancelled))
        return [self.finish(self._counted(item)) for item in work]

    def _rebuilt(self, container: Any) -> Any:
        before = list(_parts(container))
        after = [self.finish(part) for part in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return container
        if isinstance(container, dict):
            return dict(zip(container, after, strict=True))
        if isinstance(container, tuple):
            return getattr(container, "_make", tuple)(after)
        return after

    async def _listed(self, iterator: AsyncIterator[Any]) -> list[Any]:
        return [self._counted(item) async for item in iterator]

    def _counted(self, item: Any) -> Any:
        self._items += 1
        if self._items > MOST_ITEMS:
            raise SetupError(
                f"The iterators that were returned had not ended after {MOST_ITEMS:,} items. "
                "Do the work in a loop, and return plain data."
            )
        return item
