"""A task's parameters: which values a call gives them, and what is recorded of that."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

from ..base.text import describe
from ..errors import InvalidCall, WrongArguments
from . import defaults, model_fields
from .digests import EXTRA, FIELD, PREFIX, UNPLACED, Mark, defaults_in, digest, entry_name
from .fingerprint import SCALARS, Simplify, canonical, first_canonical, first_fingerprint

Arguments = dict[str, Any]
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14, the usual way fails on a name that only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


class Parameters:
    def __init__(
        self,
        task: str,
        signature: inspect.Signature,
        ignored: Collection[str],
        simplify: Simplify,
        names_in_scope: Mapping[str, Any],
    ) -> None:
        """`names_in_scope` are for annotations that are written as text."""
        self.signature = signature
        self._task = task
        self._ignored = ignored
        self._simplify = simplify
        self._names_in_scope = names_in_scope
        self._canonical = partial(canonical, simplify=simplify)
        parameters = signature.parameters.values()
        self.named = [p.name for p in parameters if p.kind not in VARIADIC]
        self.extra_keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self.defaults = {
            p.name: () if p.kind is p.VAR_POSITIONAL else p.default
            for p in parameters
            if p.default is not p.empty or p.kind is p.VAR_POSITIONAL
        }
        self._all_positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._heads = {
            p.name: f"{entry_name(p.name)}:{place}:"
            for place, p in enumerate(parameters)
            if p.kind is not p.VAR_KEYWORD
        }
        # Now, before a body can change a default that is a list.
        self._default_texts = self._texts_of_defaults(canonical)
        self._first_default_texts = self._texts_of_defaults(first_canonical)
        self._omitted = {name: self._omission(name) for name in self.defaults}

    def may_take_defaults(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Its own, or those of a model's fields."""
        gives_all = self._all_positional and len(args) + len(kwargs) == len(self.named)
        return bool(self._models or (self.defaults and not gives_all))

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Without the parameters that are left to their defaults."""
        if self._all_positional and not kwargs and len(args) == len(self.named):
            return dict(zip(self.named, args, strict=True))
        try:
            return self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise WrongArguments(
                f"The arguments do not fit {self._task}{self.signature}: {error}."
            ) from None

    def with_defaults(self, given: Arguments) -> Arguments:
        if len(given) == len(self.signature.parameters):
            return given
        return {
            name: given[name] if name in given else self.defaults.get(name, {})
            for name in self.signature.parameters
        }

    def leaves_open(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the task has this parameter, and the call gives it no value."""
        try:
            given = self.signature.bind_partial(*args, **kwargs).arguments
        except TypeError:
            return False
        return name in self.named and name not in given

    def digests(self, given: Arguments, unknown: Mapping[str, Any] | None = None) -> str:
        """`unknown` are keywords of a stored call, for which the task has no parameter now."""
        try:
            return PREFIX + " ".join(self._entries(given, unknown or {}))
        except (TypeError, RecursionError) as error:
            raise self._incomparable(error) from None

    def kept_defaults(self, recorded: str, given: Arguments) -> Arguments:
        """The defaults that a call was made with, where this version has others."""
        kept = defaults_in(recorded)
        return {
            name: defaults.read(was[1], self.defaults[name])
            for name, omitted in self._omitted.items()
            if name not in given and name not in self._ignored and self._takes_a_keyword(name)
            if (was := kept.get(entry_name(name))) and was[0] != omitted.partition("=")[0]
        }

    def digests_of_stored(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """For a call that was stored without any, and may no longer fit."""
        unknown = {
            name: value
            for name, value in kwargs.items()
            if name not in self.named and not self.extra_keywords
        }
        known = {name: value for name, value in kwargs.items() if name not in unknown}
        try:
            given = self.signature.bind_partial(*args, **known).arguments
        except TypeError:
            return f"{PREFIX}*:{UNPLACED}:{Mark.GIVEN}:"
        # Keywords that have gone stand for the parameters that now lack a value, if they tally.
        lacking = [name for name in self.named if name not in given and name not in self.defaults]
        if len(lacking) == len(unknown) == 1:
            given[lacking[0]], unknown = unknown.popitem()[1], {}
        return self.digests(given, unknown)

    def first_fingerprint(self, task: str, given: Arguments) -> str:
        """Format 1, which leaves out whatever equals its default."""
        try:
            texts = {
                name: first_canonical(value, self._simplify)
                for name, value in self._flat(given).items()
                if name not in self._ignored
            }
        except (TypeError, RecursionError) as error:
            raise self._incomparable(error) from None
        defaults = self._first_default_texts
        return first_fingerprint(task, {n: t for n, t in texts.items() if t != defaults.get(n)})

    def _flat(self, given: Arguments) -> Arguments:
        flat = dict(given)
        for name, value in flat.pop(self.extra_keywords, {}).items():  # type: ignore[arg-type]
            flat[f"**{name}" if name in self._heads else name] = value
        return flat

    def _entries(self, given: Arguments, unknown: Mapping[str, Any]) -> Iterator[str]:
        flat = self._flat(given) if self.extra_keywords else given
        for name, head in self._heads.items():
            if name in self._ignored:
                yield f"{head}{Mark.IGNORED}:"
            elif name in flat:
                value = flat[name]
                text = self._canonical(value)
                mark = Mark.DEFAULT if text == self._default_texts.get(name) else Mark.GIVEN
                yield f"{head}{mark}:{digest(text)}"
                if type(value) not in SCALARS:
                    yield from self._fields(name, value)
            elif name in self.defaults:
                yield f"{head}{Mark.OMITTED}:{self._omitted[name]}"
        if self.extra_keywords or unknown:
            others = [(name, EXTRA, flat[name]) for name in flat.keys() - self._heads.keys()]
            others += [(name, UNPLACED, value) for name, value in unknown.items()]
            for name, place, value in sorted(others, key=lambda other: other[0]):
                if name not in self._ignored:
                    value_digest = digest(self._canonical(value))
                    yield f"{entry_name(name)}:{place}:{Mark.GIVEN}:{value_digest}"

    def _omission(self, name: str) -> str:
        if not (text := self._default_texts.get(name)):
            return ""
        word = self._takes_a_keyword(name) and defaults.written(name, self.defaults[name])
        return f"{digest(text)}={word}" if word else digest(text)

    def _takes_a_keyword(self, name: str) -> bool:
        kind = self.signature.parameters[name].kind
        return kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)

    def _fields(self, name: str, value: Any) -> list[str]:
        if name not in self._models and not model_fields.is_model_instance(value):
            return []
        columns = model_fields.columns(value, self._models.get(name), self._canonical)
        return sorted(f"{path}:{FIELD}:{mark}:{digest(text)}" for path, mark, text in columns)

    @cached_property
    def _models(self) -> dict[str, Any]:
        """The annotations that hold models. Late, when all that they name has been defined."""
        found = {}
        for name, parameter in self.signature.parameters.items():
            holder = SimpleNamespace(__annotations__={name: parameter.annotation})
            with suppress(Exception):  # it is compared as plain data
                annotation = get_type_hints(holder, dict(self._names_in_scope))[name]
                if model_fields.holds_models(annotation):
                    found[name] = annotation
        return found

    def _texts_of_defaults(self, spell: Callable[[Any, Simplify], str]) -> dict[str, str]:
        texts = {}
        for name, default in self.defaults.items():
            with suppress(TypeError, RecursionError):  # no message can carry its equal
                texts[name] = spell(default, self._simplify)
        return texts

    def _incomparable(self, error: Exception) -> InvalidCall:
        return InvalidCall(
            f"The arguments of {self._task} cannot be compared ({describe(error)}). "
            "Pass plain data, or list the parameter in ignore_args."
        )
