"""Takes a model apart by field, so that one which has gained or lost a field still compares."""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .digests import Mark, entry_name

Canonical = Callable[[Any], str]

_DEEPEST = 8
_NONE: Any = object()
_STABLE_FACTORIES = (list, dict, set, tuple, frozenset)


class Column(NamedTuple):
    """One field, over all the models that stand at its place in the value."""

    path: str
    mark: Mark
    text: str


class _Field(NamedTuple):
    annotation: Any
    default: Any


def holds_models(annotation: Any) -> bool:
    return _is_model(annotation) or any(map(holds_models, typing.get_args(annotation)))


def columns(value: Any, annotation: Any, canonical: Canonical) -> Iterator[Column]:
    """`annotation` tells which dicts are models. A model that travels as itself needs none."""
    return _columns("$", Mark.GIVEN, [value], annotation, canonical)


def is_model_instance(value: Any) -> bool:
    return _is_model(type(value)) and hasattr(value, "__dict__")


def _columns(
    path: str, mark: Mark, values: Sequence[Any], annotation: Any, canonical: Canonical
) -> Iterator[Column]:
    present = [value for value in values if value is not None]
    kind = _without_none(annotation)
    if present and is_model_instance(present[0]):
        kind = type(present[0])
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if not present or path.count(".") >= _DEEPEST or not holds_models(kind):
        yield Column(path, mark, canonical(values))
    elif _is_model(kind) and all(isinstance(v, Mapping) or type(v) is kind for v in present):
        classes = [None if v is None else type(v).__name__ for v in values]
        yield Column(path, mark, f"models{canonical(classes)}")
        yield from _fields(path, [_as_mapping(value) for value in present], kind, canonical)
    elif origin in (dict, Mapping) and all(isinstance(value, Mapping) for value in present):
        ordered = [v and sorted(v.items(), key=lambda item: canonical(item[0])) for v in values]
        names = [items and [name for name, _ in items] for items in ordered]
        yield Column(path, mark, f"dicts{canonical(names)}")
        items = [item for pairs in ordered if pairs for _, item in pairs]
        yield from _columns(f"{path}.*", Mark.GIVEN, items, inner[-1], canonical)
    elif origin in (list, tuple, Sequence) and all(isinstance(v, list | tuple) for v in present):
        lengths = [None if value is None else len(value) for value in values]
        yield Column(path, mark, f"lists{canonical(lengths)}")
        items = [item for value in present for item in value]
        yield from _columns(f"{path}.*", Mark.GIVEN, items, inner[0], canonical)
    else:
        yield Column(path, mark, canonical(values))


def _fields(
    path: str, rows: list[Mapping[Any, Any]], model: type, canonical: Canonical
) -> Iterator[Column]:
    declared = _declared(model)
    for name in {*declared, *(name for row in rows for name in row)}:
        annotation, default = declared.get(name, _Field(None, _NONE))
        inner = f"{path}.{entry_name(name if isinstance(name, str) else f'*{canonical(name)}')}"
        if default is _NONE:
            if all(name in row for row in rows):
                values = [row[name] for row in rows]
                yield from _columns(inner, Mark.GIVEN, values, annotation, canonical)
            elif any(name in row for row in rows):
                cells = [[row[name]] if name in row else [] for row in rows]
                yield Column(inner, Mark.GIVEN, f"some{canonical(cells)}")
            continue
        dumped, spellings = _as_dumped(default, canonical)
        given = [row[name] for row in rows if name in row]
        is_default = all(canonical(value) in spellings for value in given)
        mark = Mark.OMITTED if not given else Mark.DEFAULT if is_default else Mark.GIVEN
        values = [row.get(name, dumped) for row in rows]
        yield from _columns(inner, mark, values, annotation, canonical)


def _as_dumped(default: Any, canonical: Canonical) -> tuple[Any, set[str]]:
    """A default as a message would carry it, and each way in which one may."""
    dumped, spellings = None, set()
    with suppress(TypeError, RecursionError):
        spellings.add(canonical(default))
        dumped = default
    with suppress(ValueError, TypeError):
        dumped = to_jsonable_python(default)
        spellings.add(canonical(dumped))
    return dumped, spellings


@lru_cache(maxsize=256)
def _declared(model: Any) -> dict[str, _Field]:
    found: list[tuple[str, Any, Any, Any]]
    if issubclass(model, BaseModel):
        found = [
            (
                name,
                field.annotation,
                _NONE if field.is_required() else field.default,
                field.default_factory,
            )
            for name, field in model.model_fields.items()
        ]
    else:
        missing = dataclasses.MISSING
        found = [
            (
                field.name,
                field.type,
                _NONE if field.default is missing else field.default,
                None if field.default_factory is missing else field.default_factory,
            )
            for field in dataclasses.fields(model)
        ]
    return {
        name: _Field(annotation, default if factory is None else _made_by(factory))
        for name, annotation, default, factory in found
    }


def _made_by(factory: Any) -> Any:
    """Any other factory may give the time or an id, and is the user's to call."""
    return factory() if factory in _STABLE_FACTORIES else _NONE


def _as_mapping(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    private = getattr(value, "__pydantic_private__", None) or {}
    return {**vars(value), **(getattr(value, "model_extra", None) or {}), **private}


def _is_model(kind: Any) -> bool:
    if not isinstance(kind, type) or typing.get_origin(kind):
        return False
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) is typing.Annotated:
        return _without_none(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        choices = [each for each in typing.get_args(annotation) if each is not type(None)]
        return _without_none(choices[0]) if len(choices) == 1 else None
    return annotation
