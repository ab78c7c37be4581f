"""`names.txt` holds all that users can rely on. After a release, it may only be extended."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing
from enum import Enum
from pathlib import Path

import click
from celery import Celery, Task

import onceproof
import onceproof.testing
from onceproof.config.pipeline_file import CommandPipeline, PassedVariables
from onceproof.config.settings import Settings
from onceproof.jobs.definitions import options
from onceproof.tasks import events
from onceproof.tasks.cli.entry import main
from onceproof.tasks.flower import bulk, changes, pages, signal_form

GROUPS = ("operations", "groups", "reviews", "todos", "events")


def shape(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare))


def members(label, owner, names=None):
    for name in dir(owner) if names is None else names:
        if not name.startswith("_"):
            value = getattr(owner, name, None)
            yield f"{label}.{name}{shape(value) if inspect.isroutine(value) else ''}"


def snapshots_in(hint):
    """Also those that are not exported, but that a field or a call leads to."""
    if dataclasses.is_dataclass(hint):
        yield hint
    inner = typing.get_type_hints(hint).values() if dataclasses.is_dataclass(hint) else ()
    for each in (*inner, *typing.get_args(hint)):
        yield from snapshots_in(each)


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        label = f"{module.__name__}.{name}"
        if inspect.isfunction(value) or name in ("Onceproof", "Applied", "Check", "Work"):
            yield label + shape(value)
        elif issubclass(value, Exception):
            yield f"{label} < {', '.join(base.__name__ for base in value.__bases__)}"
            if "__init__" in vars(value):
                yield label + shape(value)
                yield from members(name, None, vars(value("why")))
        elif issubclass(value, Enum):
            yield from (f"{label}.{each.name} = {each.value!r}" for each in value)
            yield from members(name, value, vars(value).keys() - value.__members__.keys())
        else:
            yield label
        yield from fields_of(value)


def fields_of(hint):
    for kind in snapshots_in(hint):
        yield from members(kind.__name__, kind, {*dir(kind), *typing.get_type_hints(kind)})


def objects(once):
    yield from members("once", once)
    yield from members("CurrentOperation", onceproof.CurrentOperation)
    # What a guarded task has that a Celery task lacks.
    yield from members("OnceTask", onceproof.OnceTask, {*dir(onceproof.OnceTask)} - {*dir(Task)})
    for group in GROUPS:
        calls = getattr(once, group)
        yield from members(f"once.{group}", calls)
        for name, call in inspect.getmembers(calls, inspect.ismethod):
            if not name.startswith("_"):
                yield from fields_of(inspect.signature(call).return_annotation)


def commands(command, words):
    yield words
    for each in command.params:
        if isinstance(each, click.Option):
            yield from (f"{words} {flag}" for flag in (*each.opts, *each.secondary_opts))
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from commands(command.get_command(None, name), f"{words} {name}")


def names_in_text(app):
    settings = Settings().model_dump(by_alias=True)
    yield from (f"setting {name} = {default!r}" for name, default in settings.items())
    yield from (f"option {name} = {default!r}" for name, default in options.DEFAULTS.items())
    yield from (f"toml {name}" for name in CommandPipeline.model_fields)
    yield from (f"toml env.{name}" for name in PassedVariables.model_fields)
    yield from (f"event {name}" for name in events._TYPES)
    yield from (
        f"route /onceproof{path}"
        for path in (*pages.ROUTES, *changes.ROUTES, *bulk.ROUTES, *signal_form.ROUTES)
    )
    # Messages that wait through an upgrade hold these. The demo's own do not count.
    yield from (f"task {name}" for name in app.tasks if re.match(r"onceproof\.(?!tasks\.)", name))
    yield from commands(main, "command onceproof")


def surface(database_url):
    with Celery("surface", set_as_current=False) as app:
        once = onceproof.Onceproof(app, database_url=database_url)
        return {
            *exported(onceproof),
            *exported(onceproof.testing),
            *objects(once),
            *names_in_text(app),
        }


def test_nothing_public_comes_goes_or_changes_unnoticed(sandbox):
    pinned = set(Path(__file__).with_name("names.txt").read_text().splitlines())
    found = surface(sandbox.database_url)
    assert sorted(pinned - found) == [], "Users rely on these."
    assert sorted(found - pinned) == [], "Make these private, or add them to names.txt for good."


def test_snapshots_and_errors_load_neither_celery_nor_a_driver():
    light = sorted({*onceproof.__all__} - {"Onceproof", "OnceTask"})
    code = f"import sys; from onceproof import {', '.join(light)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"celery", "psycopg", "pydantic", "redis", "sqlalchemy"}
