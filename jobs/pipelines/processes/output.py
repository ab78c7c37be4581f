"""Keeps the start and the end of what commands print, and passes it on as they print it."""

import codecs
from collections.abc import Callable

from ...base.redaction import RedactingStream, Redactor
from ...base.secret_shapes import LONGEST_SECRET

# Kept beyond each cut, so that a secret which the cut divides is still recognised.
_MARGIN = 2 * LONGEST_SECRET
_LIVE_PER_FLUSH = 128 * 1024
_ENDING = 2048


class Output:
    """Holds at most a few times `limit` bytes. All that it gives out is redacted."""

    def __init__(
        self, redactor: Redactor, limit: int, live: Callable[[str], None] | None = None
    ) -> None:
        self._redactor, self._limit = redactor, limit
        self._live = _Live(redactor, live) if live else None
        self._start, self._end = bytearray(), bytearray()
        self._size = self._last_note = 0

    @property
    def is_whole(self) -> bool:
        return self._size <= self._limit

    def write(self, data: bytes) -> None:
        self._size += len(data)
        self._start += data[: self._limit + _MARGIN - len(self._start)]
        self._end += data
        del self._end[: -(self._limit // 2 + _MARGIN)]
        if self._live:
            self._live.write(data)

    def note(self, line: str) -> None:
        """Adds a line of the runtime's own, which heads what the next command prints."""
        gap = "\n" if self._end and not self._end.endswith(b"\n") else ""
        self.write(f"{gap}[onceproof] {line}\n".encode(errors="replace"))
        self._last_note = self._size
        self.flush()

    def flush(self) -> None:
        if self._live:
            self._live.flush()

    def close(self) -> None:
        if self._live:
            self._live.flush(last=True)

    def ending(self) -> str:
        """The last of what was printed since the latest note."""
        return self._last(min(self._size - self._last_note, _ENDING))

    def text(self) -> str:
        if self.is_whole:
            whole = self._redactor(_decode(self._start))
            if len(whole.encode()) <= self._limit:
                return whole
        half = self._limit // 2 - 50
        kept, beyond = _decode(self._start[:half]), _decode(self._start[: half + _MARGIN])
        start = self._redactor.excerpt(beyond, 0, len(kept)).encode()[:half]
        end = self._last(half).encode()[-half:]
        gap = f"\n[onceproof] {max(self._size - 2 * half, 0):,} bytes left out\n"
        return start.decode(errors="ignore") + gap + end.decode(errors="ignore")

    def _last(self, size: int) -> str:
        around = self._end[-(size + _MARGIN) :]
        before = _decode(around[: max(len(around) - size, 0)])
        text = _decode(around)
        return self._redactor.excerpt(text, len(before), len(text))


class _Live:
    """Passes text on in whole lines, and skips ahead when it comes faster than anyone reads."""

    def __init__(self, redactor: Redactor, send: Callable[[str], None]) -> None:
        self._redactor, self._send = redactor, send
        self._waiting = bytearray()
        self._skipped = self._distrusted = 0
        self._begin()

    def write(self, data: bytes) -> None:
        self._waiting += data
        excess = len(self._waiting) - _LIVE_PER_FLUSH - _MARGIN
        if excess > 0:
            del self._waiting[:excess]
            self._skipped += excess

    def flush(self, *, last: bool = False) -> None:
        notice = ""
        if self._skipped:
            notice = f"\n[onceproof] {self._skipped + _MARGIN:,} bytes left out\n"
            # What follows a gap may be the second half of a secret.
            self._skipped, self._distrusted = 0, _MARGIN
            self._begin()
        text = self._stream.feed(self._decoder.decode(self._waiting, final=last))
        text += self._stream.close() if last else ""
        self._waiting.clear()
        text, self._distrusted = text[self._distrusted :], max(self._distrusted - len(text), 0)
        if notice or text:
            self._send(notice + text)

    def _begin(self) -> None:
        self._stream = RedactingStream(self._redactor)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")


def _decode(data: bytearray) -> str:
    return data.decode(errors="replace")
