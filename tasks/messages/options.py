"""Celery's options for a call: those that cannot be obeyed, and those that are for Kombu.

A worker trusts a message's headers. A time limit that is no number would end it, each time that
the outbox sent the message again.
"""

import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

from celery.app.task import Task
from kombu import compression

from ...jobs.base.sizes import surely_exceeds
from ...jobs.definitions.options import is_duration
from ...jobs.errors import InvalidCall
from .envelope import slot_of
from .notes import PROPERTY

LONGEST_NAME = 255  # as in AMQP
LARGEST_HEADERS = 64 * 1024  # AMQP sends them in one frame, of twice this size
MOST_SIGNATURES = 100_000
FOLLOWERS = ("link", "link_error", "chain", "chord")

# Celery acts on these itself. It hands every other option to Kombu's `publish`.
_FOR_CELERY = frozenset({
    *FOLLOWERS, "add_to_parent", "argsrepr", "connection", "countdown", "eta", "event_dispatcher",
    "exchange", "exchange_type", "expires", "group_id", "group_index", "headers", "ignore_result",
    "kwargsrepr", "parent_id", "producer", "publisher", "queue", "redelivered",
    "replaced_task_nesting", "result_cls", "retries", "root_id", "route_name", "router",
    "routing_key", "serializer", "shadow", "soft_time_limit", "stamped_headers", "task_id",
    "task_type", "time_limit",
    # About the sender's own connection. The relay has another.
    "confirm_timeout", "declare", "retry", "retry_policy", "timeout",
})  # fmt: skip
# Kombu or the broker puts these among a delivered message's properties, for that delivery alone.
_OF_ONE_DELIVERY = _FOR_CELERY | {
    *("application_headers", "body_encoding", "content_encoding", "content_type", "correlation_id"),
    *("delivery_info", "delivery_mode", "delivery_tag", "expiration", "priority", "reply_to"),
    *("timestamp", "user_id", PROPERTY),
}


def is_name(value: object) -> bool:
    return isinstance(value, str) and len(value) <= LONGEST_NAME and value.isprintable()


def _names_something(value: Any) -> bool:
    return is_name(getattr(value, "name", value))


def _is_seconds(value: Any) -> bool:
    """Below zero is in the past."""
    return isinstance(value, int | float) and abs(value) < 1e18 and is_duration(abs(value))


def _is_time_limit(value: Any) -> bool:
    return _is_seconds(value) and value >= 0


def _is_moment(value: Any) -> bool:
    """In every time zone. Python's years end at 1 and 9999."""
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        return False
    return isinstance(moment, datetime) and 1 < moment.year < 9999


def _is_compression(value: Any) -> bool:
    try:
        compression.get_encoder(value)
    except (KeyError, TypeError):
        return not value
    return True


def _is_list_of(is_right: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_right, value))


_NAME = f"printable text of at most {LONGEST_NAME} characters"
_SECONDS = "a number of seconds, within 100 years"
_MOMENT = "a datetime before the year 9999"
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("queue", "exchange"), (_names_something, _NAME)),
    **dict.fromkeys(("routing_key", "reply_to", "serializer"), (is_name, _NAME)),
    **dict.fromkeys(("time_limit", "soft_time_limit", "expiration"), (_is_time_limit, _SECONDS)),
    **dict.fromkeys(
        ("shadow", "argsrepr", "kwargsrepr"), (lambda value: isinstance(value, str), "text")
    ),
    **dict.fromkeys(
        ("body", "content_type", "content_encoding"), (lambda _: False, "left to the serialiser")
    ),
    "countdown": (_is_seconds, _SECONDS),
    "eta": (_is_moment, _MOMENT),
    "expires": (lambda value: _is_seconds(value) or _is_moment(value), f"{_SECONDS}, or {_MOMENT}"),
    "priority": (lambda value: isinstance(value, int) and 0 <= value <= 255, "from 0 to 255"),
    "delivery_mode": (lambda value: value in (1, 2, "transient", "persistent"), "1 or 2"),
    "compression": (_is_compression, "a method that Kombu has, such as 'gzip'"),
    "stamped_headers": (lambda value: _is_list_of(is_name, value), "a list of names"),
    "headers": (
        lambda value: isinstance(value, Mapping) and all(map(is_name, value)),
        f"a dict, whose keys are {_NAME}",
    ),
}
# `headers=` can overwrite Celery's own.
_HEADER_RULES = {
    **{name: _RULES[name] for name in ("eta", "shadow", "argsrepr", "kwargsrepr")},
    "expires": (lambda value: isinstance(value, str) and _is_moment(value), f"{_MOMENT}, as text"),
    "stamped_headers": _RULES["stamped_headers"],
    "stamps": (lambda value: isinstance(value, Mapping), "a dict"),
    "timelimit": (
        lambda value: (
            _is_list_of(lambda limit: limit is None or _is_time_limit(limit), value)
            and len(value) == 2
        ),
        "two numbers of seconds",
    ),
}


def check(options: Mapping[str, Any]) -> None:
    """One call's own options, without those of what follows it."""
    _obey(_RULES, options, "The option")
    for name in ("link", "link_error"):
        _refuse_names_and_tasks(name, options.get(name))
    if headers := options.get("headers"):
        _obey(_HEADER_RULES, headers, "The header")
        slot_of(headers)
    stamps = [options.get(name) for name in options.get("stamped_headers") or ()]
    labels = [options.get(name) for name in ("shadow", "argsrepr", "kwargsrepr")]
    carried = [headers, *stamps, *labels, *for_kombu(options).values()]
    if surely_exceeds(filter(None, carried), LARGEST_HEADERS, "the headers"):
        raise headers_too_large()


def _refuse_names_and_tasks(option: str, links: Any) -> None:
    """Celery takes these as members of a canvas, but no worker can follow them as links."""
    for link in links if isinstance(links, list | tuple | set) else (links,):
        if isinstance(link, str | Task):
            given = f"the task {link.name} itself" if isinstance(link, Task) else shown(link)
            raise InvalidCall(
                f"The option {option} takes signatures, such as notify.s(); not {given}."
            )


def headers_too_large() -> InvalidCall:
    return InvalidCall(
        f"The headers and options have more than {LARGEST_HEADERS} bytes. "
        "Pass what is large as an argument, or pass an id."
    )


def for_kombu(options: Mapping[str, Any]) -> dict[str, Any]:
    """Such as `priority`, or SQS's `MessageGroupId`."""
    stamps = options.get("stamped_headers") or ()
    return {
        name: value
        for name, value in options.items()
        if name not in _FOR_CELERY and name not in stamps and value is not None
    }


def given_by_sender(properties: Mapping[str, Any] | None) -> dict[str, Any]:
    """What `for_kombu` was for a message that has been delivered, as far as it is plain data."""
    if not properties or properties.keys() <= _OF_ONE_DELIVERY:
        return {}
    return {
        name: value
        for name, value in properties.items()
        if name not in _OF_ONE_DELIVERY and isinstance(value, str | int | float | list | dict)
    }


def signatures_in(canvas: Any) -> Iterator[Mapping[str, Any]]:
    """With the members of each, and all that follows it. Ends even if a generator does not."""
    waiting, room = [canvas], MOST_SIGNATURES
    while waiting:
        part = waiting.pop()
        inside = list(islice(_inside(part), room + 1))
        if (room := room - len(inside)) < 0:
            raise InvalidCall(
                f"The canvas has more than {MOST_SIGNATURES} parts, or holds itself. "
                "Send it in pieces, or use once.enqueue_many()."
            )
        waiting += inside
        if isinstance(part, Mapping):
            yield part


def _inside(part: Any) -> Iterable[Any]:
    if part is None or isinstance(part, str | Task):  # Celery makes a signature of a task's name
        return ()
    if isinstance(part, Mapping):
        options, kwargs = part.get("options") or {}, part.get("kwargs") or {}
        if is_name(part.get("task")) and all(isinstance(x, Mapping) for x in (options, kwargs)):
            members = ("tasks", "header", "body") if part.get("subtask_type") else ()
            found = (*map(options.get, FOLLOWERS), *map(kwargs.get, members))
            return [each for each in found if each is not None]
    elif isinstance(part, Collection):  # Celery wraps a generator in one, which keeps its items
        return part
    raise InvalidCall(f"{shown(part)} is not a signature, such as charge.s(7).")


def shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # an integer with too many digits
        return f"this {type(value).__name__}"


def _obey(
    rules: Mapping[str, tuple[Callable[[Any], bool], str]], given: Mapping[str, Any], what: str
) -> None:
    for name, value in given.items():
        if value is not None and name in rules and not rules[name][0](value):
            raise InvalidCall(f"{what} {name} must be {rules[name][1]}; not {shown(value)}.")
