"""Taking exceptions apart, and making them again without their constructors."""

from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

# A group's members are copied one by one, and an `AttributeError` may point at anything at all.
_NOT_COPIED = ("exceptions", "obj")


def fields_of(error: BaseException) -> dict[str, Any]:
    """Also those that live outside `__dict__`, such as the `filename` of an `OSError`."""
    slots = (
        name
        for kind in type(error).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    )
    values = {name: getattr(error, name, None) for name in slots if name not in _NOT_COPIED}
    return {**{name: value for name, value in values.items() if value is not None}, **vars(error)}


def blank(
    kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]
) -> BaseException:
    """Made without the class's own constructor, which may take anything."""
    copy: BaseException = _built_in(kind).__new__(kind, *args)
    for name, value in {**fields, "args": args}.items():
        with suppress(AttributeError, TypeError):
            object.__setattr__(copy, name, value)
    return copy


def reading_as(kind: type[BaseException], text: str) -> type[BaseException]:
    """For a class whose message comes from something that cannot be copied."""
    methods: dict[str, Any] = {
        "__str__": lambda _: text,
        "__repr__": lambda _: f"{kind.__name__}({text!r})",
        "__reduce__": lambda _: (blank, (kind, (text,), {})),
    }
    return named_as(kind, (kind,), methods)


def _built_in(kind: Any) -> Any:
    while kind.__module__ != "builtins":
        kind = kind.__base__
    return kind


def named_as(kind: type, bases: tuple[type, ...], methods: dict[str, Any]) -> type[BaseException]:
    """Result backends store the name of a class, so the caller gets the original."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, bases, {**names, **methods})


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
