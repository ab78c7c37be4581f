"""Memory in which a pool process tells the main process how far its pack has come.

It outlives the pool process, and costs neither of them a system call.
"""

import mmap
import pickle
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from celery.exceptions import TaskPredicate

from ...models.payload import Payload

_PAGE = 2**16
_PAGES = 512  # only those in use take memory
_CLOSED = 0
_PROGRESS = struct.Struct("<Id")  # how many members have begun, and when the last did
_PROGRESS_AT, _ENTRIES_AT = 4, 16
_UNENTERED, _UNENTERED_AT = struct.Struct("<H"), 2  # a member's number, from 1
_ENTRY = struct.Struct("<II")  # its length and its checksum

Outcome = tuple[int, Any, float]  # as Celery's tracer gives it: failed, value, seconds

_memory: list[mmap.mmap] = []
_free = deque(range(_PAGES))


def share_with_forks() -> None:
    if not _memory:
        _memory.append(mmap.mmap(-1, _PAGE * _PAGES))


def error_in(outcome: Outcome) -> BaseException | None:
    if not outcome[0]:
        return None
    error: BaseException = getattr(outcome[1].exception, "exc", outcome[1].exception)
    return error


class Journal:
    """One page. Each process has its own copy of this object, and its own place in the entries."""

    def __init__(self, serial: int) -> None:
        """Raises `IndexError` if every page is in use."""
        self.page = _free.pop()
        self._start = self.page * _PAGE
        self._at = self._start + _ENTRIES_AT
        self._serial = serial % 2**32  # in each checksum, so that no older entry passes
        _memory[0][self._start : self._at] = bytes(_ENTRIES_AT)

    @staticmethod
    def free(page: int) -> None:
        _free.append(page)

    @property
    def is_closed(self) -> bool:
        return bool(_memory[0][self._start + _CLOSED])

    def close(self) -> None:
        _memory[0][self._start + _CLOSED] = 1

    def progress(self) -> tuple[int, float]:
        return _PROGRESS.unpack_from(_memory[0], self._start + _PROGRESS_AT)

    def begin(self, place: int) -> bool:
        """It writes before it looks, and whoever closes does the opposite."""
        before = self.progress()
        if before[0] != place:  # the pool has handed this pack to a second process
            return False
        self._note(place + 1, time.monotonic())
        if self.is_closed:
            self._note(*before)
            return False
        return True

    def note_unentered(self, place: int | None) -> None:
        """That member was claimed ahead. Until None is noted, its body has not been entered."""
        start = self._start + _UNENTERED_AT
        number = 0 if place is None else place + 1
        _memory[0][start : start + _UNENTERED.size] = _UNENTERED.pack(number)

    def unentered(self) -> int | None:
        """This is sure only once the process has died."""
        [number] = _UNENTERED.unpack_from(_memory[0], self._start + _UNENTERED_AT)
        return number - 1 if number else None

    def end(self, outcome: Outcome, unwritten: Payload | None) -> bool:
        """False if the outcome must go through the pool, at once.

        One that will be sent again does, or its next delivery could be announced before it.
        """
        if outcome[0] and isinstance(error_in(outcome), TaskPredicate):
            return False
        try:
            data = pickle.dumps((self.progress()[1], outcome, unwritten))
            if outcome[0]:
                pickle.loads(data)  # noqa: S301 - some exceptions cannot be made again
        except Exception:  # the pool says what is wrong with it
            return False
        entry = _ENTRY.pack(len(data), zlib.crc32(data, self._serial)) + data
        if self._at + len(entry) + _ENTRY.size > self._start + _PAGE:
            return False
        _memory[0][self._at : self._at + len(entry)] = entry
        self._at += len(entry)
        return True

    def _note(self, begun: int, at: float) -> None:
        # Not `pack_into`, which writes zeros first.
        start = self._start + _PROGRESS_AT
        _memory[0][start : start + _PROGRESS.size] = _PROGRESS.pack(begun, at)

    def read(self) -> Iterator[tuple[float, Outcome, Payload | None]]:
        """The entries that are new and whole, each with the time at which its member began."""
        while True:
            length, checksum = _ENTRY.unpack_from(_memory[0], self._at)
            start = self._at + _ENTRY.size
            if not 0 < length <= self._start + _PAGE - start:
                return
            data = _memory[0][start : start + length]
            if zlib.crc32(data, self._serial) != checksum:
                return
            self._at = start + length
            yield pickle.loads(data)  # noqa: S301 - as the pool's own results are
