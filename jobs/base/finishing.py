"""Runs the work that a function has handed back undone, so that its return proves something."""

import dataclasses
import inspect
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType, MemberDescriptorType
from typing import Any

from ..coroutines import awaiting
from ..errors import SetupError

MOST_ITEMS = 1_000_000
_SCALARS = frozenset({type(None), str, int, float, bool, bytes})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_SURELY_WORK = (CoroutineType, GeneratorType, AsyncGeneratorType)


def finished(value: Any, is_cancelled: Callable[[], bool] | None = None) -> Any:
    """Awaitables are awaited and iterators become lists, also inside containers and objects.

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
        else:
            seen[id(value)] = value
            waiting += _fields(value).values()
    return work


def _parts(container: Any) -> Iterable[Any]:
    parts: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return parts


def _fields(value: Any) -> dict[str, Any]:
    """All of a record's. Another object's state is its own affair, but for a plain coroutine.

    They are read as stored, since a property or an ORM's attribute could run anything.
    """
    kind, fields = type(value), {}
    if isinstance(value, type):
        return {}
    if kind.__dictoffset__:
        with suppress(Exception):
            fields = dict(object.__getattribute__(value, "__dict__"))
    is_record = dataclasses.is_dataclass(kind) or any(
        hasattr(kind, mark)
        for mark in ("__pydantic_fields_set__", "__fields_set__", "__attrs_attrs__")
    )
    if not is_record:
        return {name: part for name, part in fields.items() if type(part) in _SURELY_WORK}
    for owner in kind.__mro__:
        for name, slot in vars(owner).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    fields[name] = slot.__get__(value)
    return fields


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
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._met:
            self._met[id(value)] = value, value
            if isinstance(value, _CONTAINERS):
                self._met[id(value)] = value, self._rebuilt(value)
            elif _is_work(value):
                self._met[id(value)] = value, self._do(value)
            else:
                self._fill_in(value)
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

    def _fill_in(self, holder: Any) -> None:
        """In place, as a copy would run its constructor or validators again."""
        for name, before in _fields(holder).items():
            if (after := self.finish(before)) is not before:
                if name in getattr(holder, "__dict__", ()):
                    vars(holder)[name] = after
                else:
                    object.__setattr__(holder, name, after)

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
