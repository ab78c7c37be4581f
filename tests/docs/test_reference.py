"""The reference lists all that is public and nothing else, with true signatures and defaults."""

import ast
import dataclasses
import inspect
import re

import pytest
from celery import Celery

import onceproof
import onceproof.testing
from onceproof.config.settings import Settings
from onceproof.jobs.definitions import options
from onceproof.jobs.pipelines.evidence import Role
from onceproof.tasks import events
from support.pages import ROOT, Page

ERRORS = {
    name: value
    for name in onceproof.__all__
    if inspect.isclass(value := getattr(onceproof, name)) and issubclass(value, Exception)
}
SNAPSHOTS = [
    *(getattr(onceproof, n) for n in ("Operation", "Review", "Todo", "Run", "Assignment", "Event")),
    *(onceproof.Verdict, onceproof.Evidence, onceproof.Group, onceproof.Attempt),
]


def table(heading):
    """Each name in the first column, with how it is written there and the next cell."""
    text = Page(ROOT / "docs" / "reference.md").text
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL)[1]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("|")][2:]
    return {
        span.partition("(")[0]: (span, second.strip(" `"))
        for first, second in rows
        for span in re.findall(r"`([^`]+)`", first)
    }


def public(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def as_written(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    bare = inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])
    return f"{name}{bare}".replace("<factory>", "{}")


@pytest.fixture(scope="module")
def surfaces(module_sandbox):
    with Celery("reference", set_as_current=False) as app:
        once = onceproof.Onceproof(app, database_url=module_sandbox.database_url)
        yield {
            "Names": {n: getattr(onceproof, n) for n in onceproof.__all__ if n not in ERRORS},
            "Errors": ERRORS,
            "Testing": {n: getattr(onceproof.testing, n) for n in onceproof.testing.__all__},
            "Onceproof": public(once),
            "Inside a task": public(onceproof.CurrentOperation),
            **{
                n.title(): public(getattr(once, n))
                for n in ("operations", "groups", "reviews", "todos", "events")
            },
        }


@pytest.mark.parametrize(
    "heading",
    [
        "Names",
        "Errors",
        "Testing",
        "Onceproof",
        "Inside a task",
        "Operations",
        "Groups",
        "Reviews",
        "Todos",
        "Events",
    ],
)
def test_every_name_is_listed_with_its_signature(surfaces, heading):
    listed, real = table(heading), surfaces[heading]
    assert listed.keys() == real.keys()
    for name, (written, _) in listed.items():
        if "(" in written or inspect.isroutine(real[name]):
            assert written == as_written(name, real[name])


@pytest.mark.parametrize("kind", SNAPSHOTS, ids=lambda kind: kind.__name__)
def test_every_field_is_listed(kind):
    fields = {field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    assert table(kind.__name__).keys() == fields | public(kind).keys()


def test_every_state_is_listed():
    assert table("State").keys() == set(onceproof.State)


def test_every_method_that_differs_from_celerys_is_listed():
    ours = {name for name in vars(onceproof.OnceTask) if not name.startswith(("_", "on_"))}
    methods = {name for name in ours if inspect.isfunction(getattr(onceproof.OnceTask, name))}
    assert table("Methods that differ from Celery's").keys() == methods


def defaults(heading):
    return {name: ast.literal_eval(default) for name, (_, default) in table(heading).items()}


def test_every_task_option_is_listed_with_its_default():
    assert defaults("Task options") == options.DEFAULTS


def test_every_setting_is_listed_with_its_default():
    assert defaults("Settings") == Settings().model_dump(by_alias=True)


def test_every_event_type_is_listed():
    sources = (
        path.read_text() for layer in ("jobs", "models") for path in (ROOT / layer).rglob("*.py")
    )
    named = re.findall(r"""["']((?:operation|review|todo|run)\.[a-z_]+)["']""", "\n".join(sources))
    assert table("Event types").keys() == {
        *events._TYPES,
        *named,
        *(f"run.{role}" for role in Role),
    }
