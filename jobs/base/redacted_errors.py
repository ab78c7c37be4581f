"""Copies of exceptions that may be logged and stored. Celery writes whatever it is handed."""

import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar, cast

from .error_parts import blank, fields_of, named_as, reading_as, text_of
from .masking import masked
from .redaction import Redactor, known_secrets, redact

E = TypeVar("E", bound=BaseException)

_LONGEST_CHAIN = 50


def redacted_error(error: E) -> E:
    """Of the same type, with its causes, notes and frames; the very same if it holds no secret."""
    try:
        copy: E = _Copier(error).copy(error)
    except Exception:  # its parts resist being read, which must not cost a caller the answer
        return cast("E", _stand_in(type(error), redact(text_of(error), known_secrets())))
    return copy


class _Copier:
    def __init__(self, error: BaseException) -> None:
        # What a message gives away may stand in `args` by itself, where no pattern knows it.
        told = "".join(traceback.format_exception(error, limit=0))
        found = [told[start:end] for start, end in Redactor().spans(told)[:100]]
        self._redactor = Redactor([*known_secrets(), *found])
        self._copies: dict[int, BaseException | None] = {}
        self._depth = 0

    def copy(self, error: BaseException | None) -> Any:
        """None where a chain runs in a circle, or is too long to follow."""
        if error is None or self._depth > _LONGEST_CHAIN:
            return None
        if id(error) not in self._copies:
            self._copies[id(error)] = None
            self._depth += 1
            self._copies[id(error)] = self._copy(error)
            self._depth -= 1
        return self._copies[id(error)]

    def _copy(self, error: BaseException) -> BaseException:
        fields = fields_of(error)
        clean = {name: self._field(name, value) for name, value in fields.items()}
        args = tuple(self._field("", value) for value in error.args)
        cause, context = self.copy(error.__cause__), self.copy(error.__context__)
        frames = self._frames(error.__traceback__)
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        clean_members = [self.copy(each) or Exception("...") for each in members]
        old = (*fields.values(), *error.args, *members, error.__cause__, error.__context__)
        new = (*clean.values(), *args, *clean_members, cause, context)
        is_same = all(one is other for one, other in zip(old, new, strict=True))
        if is_same and frames is error.__traceback__ and self._reads_clean(error):
            return error
        if members:
            args = (clean["message"], clean_members)
        copy = self._like(error, args, clean)
        copy.__cause__, copy.__context__ = cause, context
        copy.__suppress_context__ = error.__suppress_context__
        return copy.with_traceback(frames)

    def _like(
        self, error: BaseException, args: tuple[Any, ...], fields: dict[str, Any]
    ) -> BaseException:
        kind, text = type(error), self._redactor(text_of(error))
        try:
            copy = blank(kind, args, fields)
            if self._reads_clean(copy):
                return copy
            return blank(reading_as(kind, text), args, fields)
        except Exception:  # an extension's class, which only its own code can make
            return _stand_in(kind, text)

    def _field(self, name: str, value: object) -> Any:
        if isinstance(value, BaseException):
            return self.copy(value)
        return next(iter(masked({name: value}, self._redactor).values()))

    def _reads_clean(self, error: BaseException) -> bool:
        try:
            text = f"{error}\n{error!r}"
        except Exception:
            return False
        return self._redactor(text) == text

    def _frames(self, first: TracebackType | None) -> TracebackType | None:
        """A frame whose line of source spells out a secret stays, without that line."""
        entries, entry = [], first
        while entry is not None:
            source = traceback.format_tb(entry, limit=1)[0].partition("\n")[2]
            entries.append((entry, self._redactor.for_prose()(source) == source))
            entry = entry.tb_next
        if all(is_clean for _, is_clean in entries):
            return first
        rebuilt = None
        for entry, is_clean in reversed(entries):
            place = (entry.tb_lasti, entry.tb_lineno) if is_clean else (-1, 0)
            with suppress(TypeError):  # not a real frame: it came from another process
                rebuilt = TracebackType(rebuilt, entry.tb_frame, *place)
        return rebuilt


def _stand_in(kind: type[BaseException], text: str) -> BaseException:
    base = ValueError if issubclass(kind, ValueError) else Exception
    return named_as(kind, (base,), {})(text)
