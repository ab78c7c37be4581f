"""Finds the steps of a canvas that could never be sent, before any of it is."""

from collections.abc import Mapping
from typing import Any

from celery import Task

from ...jobs.admin.retention import FORGOTTEN, PRUNED
from ...jobs.base.codec import why_omitted
from ...jobs.errors import InvalidCall, WrongArguments
from ..messages.options import signatures_in
from ..patches.tasks import check_arguments, registered
from . import trees


def check_later_steps(app: Any, canvas: Any) -> None:
    """The first ones are checked by being sent."""
    _check_links_in(app, canvas)
    for part in trees.walk(canvas):
        kind, steps = trees.kind_of(part), trees.parts_of(part)
        if kind == "chain":
            steps = [step for step in steps if trees.last_tasks(step)]
            for step in steps[1:]:
                _takes_a_result(app, step)
            for step in steps[:-1]:
                if trees.kind_of(step) == "group" and len(trees.parts_of(step)) > 1:
                    _can_be_counted(app, step)
        elif kind == "chord":
            _can_be_counted(app, part["kwargs"].get("header"))
            for body in trees.listed(part["kwargs"].get("body")):
                _takes_a_result(app, body)


def check_result(follower: Any, result: Any) -> None:
    """A placeholder is no result to go on with, alone or among a chord's."""
    if reason := _why_any_is_omitted(result):
        tasks = [] if follower.get("immutable") else trees.first_tasks(follower)
        if taker := next((task for task in tasks if not task.get("immutable")), None):
            is_erased = reason in (FORGOTTEN, PRUNED)
            fix = "Pass the value yourself" if is_erased else "Have it return a little plain data"
            raise InvalidCall(
                f"{taker['task']} needs the result of a task that succeeded, but {reason}. "
                f"{fix}, or make this one immutable."
            )


def _why_any_is_omitted(result: Any) -> str | None:
    waiting, seen = [result], set()
    while waiting:
        if type(value := waiting.pop()) is list and id(value) not in seen:
            seen.add(id(value))
            waiting += value
        elif reason := why_omitted(value):
            return reason
    return None


def check_links(app: Any, options: Mapping[str, Any]) -> None:
    """Those among a call's options, and theirs in turn. What is malformed is refused elsewhere."""
    if link := options.get("link"):
        _check_links_in(app, {"task": "the call", "options": {"link": link}})


def _check_links_in(app: Any, canvas: Any) -> None:
    """Not errbacks: with one that does not fit, a call that succeeds still does all its work."""
    for part in list(signatures_in(canvas)):  # whole, since it refuses one that holds itself
        if not isinstance(links := trees.options_of(part).get("link"), Task):
            for link in filter(trees.is_readable, trees.listed(links)):
                _takes_a_result(app, link)


def _takes_a_result(app: Any, step: Any) -> None:
    if kind := trees.kind_of(step):
        if not step.get("args") and not step.get("immutable") and kind != "chord":
            parts = [part for part in trees.parts_of(step) if trees.last_tasks(part)]
            for part in parts[:1] if kind == "chain" else parts:
                _takes_a_result(app, part)
    elif not step.get("subtask_type") and (task := registered(app, step["task"])):
        result = () if step.get("immutable") else (None,)
        try:
            check_arguments(task, (*result, *(step.get("args") or ())), step.get("kwargs") or {})
        except TypeError as error:
            hint = " It gets the result of the step before it first." if result else ""
            raise WrongArguments(f"{task.name} cannot follow in a canvas: {error}.{hint}") from None


def _can_be_counted(app: Any, header: Any) -> None:
    plain = next((t for t in trees.tasks_in(header) if not trees.is_durable(app, t)), None)
    if plain is None:
        return
    try:
        app.backend.ensure_chords_allowed()
    except NotImplementedError:
        raise InvalidCall(
            f"This result backend cannot count a chord, and its member {plain['task']} is no "
            "guarded task of this app. Guard every member, or use another result backend."
        ) from None
