"""`onceproof todos`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from ....config.pipeline_file import ProofKind
from ....jobs.base.phrases import counted
from ....jobs.errors import InvalidCall
from ....jobs.pipelines.backlog_file import read_backlog
from ....jobs.pipelines.importing import import_backlog
from ....jobs.pipelines.terms import path_in_tree
from ....jobs.pipelines.values import TodoState
from .. import consent
from ..arguments import options
from ..arguments.naming import todo_named
from ..output import paging, screen, shapes, todo_report, todo_watch
from ..output.failures import BadUsage, Refusal
from ..target import Target, current_target

_waiting = options.together(
    click.option("--wait", is_flag=True, help="Follow the run. The exit status is 0 only if done."),
    click.option(
        "--timeout",
        type=options.patience,
        metavar="SECONDS",
        help="Stop waiting after this long; the todo goes on.",
    ),
    options.json_flag,
)
_proof = click.option(
    "--proof",
    type=click.Choice(list(map(str, ProofKind))),
    metavar="PROOF",
    help=f"In place of the pipeline's: {', '.join(ProofKind)}.",
)


@click.group()
def todos() -> None:
    """Add work that is done only with proof, and follow it.

    \b
    onceproof todos add "Fix the rounding in totals" --wait
    onceproof todos list --state failed
    """


@todos.command()
@click.argument("title")
@click.option("--pipeline", metavar="NAME", help="May be left out if there is only one.")
@click.option("--key", metavar="KEY", help="The same key again gives the same todo.")
@click.option("--body", metavar="TEXT", help="What is asked for, at length.")
@click.option("--body-file", metavar="FILE", help="The same from a file; - is standard input.")
@click.option("--params", type=options.json_value, metavar="JSON", help="An object for the steps.")
@click.option("--param", multiple=True, metavar="NAME=TEXT", help="One of them. May be repeated.")
@click.option(
    "--must-pass", multiple=True, metavar="TEST", help="A test id or glob. May be repeated."
)
@click.option(
    "--may-break", multiple=True, metavar="TEST", help="A test that may stop passing. Likewise."
)
@click.option(
    "--hidden-test",
    multiple=True,
    metavar="[PATH=]FILE",
    help="A test that only the verifier gets, at that path in the repository. Likewise.",
)
@click.option("--after", multiple=True, metavar="KEY", help="Start from its work. Likewise.")
@click.option("--base", metavar="REF", help="In place of the pipeline's.")
@_proof
@_waiting
def add(title: str, wait: bool, timeout: float | None, as_json: bool, **given: Any) -> None:
    """Add a todo, and start it.

    \b
    onceproof todos add "Fix the rounding" --must-pass tests/test_totals.py::test_round --wait
    onceproof -A shop todos add "Export December" --pipeline export --param month=12
    """
    if given["body"] is not None and given["body_file"] is not None:
        raise BadUsage("Give --body or --body-file, and not both.")
    _check_waiting(wait, timeout)
    params = _params(given["params"], given["param"])
    body = options.read_text(given["body_file"]) if given["body_file"] else given["body"] or ""
    target, key = current_target(), given["key"]
    _ = target.tasks  # pipelines are defined in their modules
    is_new = key is None or target.runtime.todos.get(key) is None
    todo = target.runtime.todos.add(
        title,
        pipeline=given["pipeline"] or _only_pipeline(target),
        key=key,
        params=params,
        body=body,
        must_pass=given["must_pass"],
        may_break=given["may_break"],
        hidden_tests=_hidden_tests(given["hidden_test"]),
        after=given["after"],
        base=given["base"],
        proof=given["proof"],
    )
    said = f"Added {todo.key}." if is_new else f"{todo.key} was added before, and is {todo.state}."
    screen.say(said, err=as_json)
    _go_on(target, todo.key, wait, timeout, as_json)


@todos.command("import")
@click.argument("file")
@click.option("--pipeline", metavar="NAME", help="For the rows that name none.")
@options.json_flag
def import_(file: str, pipeline: str | None, as_json: bool) -> None:
    """Add a backlog, from JSON Lines or CSV: all of it or nothing, and safe to repeat.

    Its fields are title, key, pipeline, body, params, must_pass, may_break, hidden_tests, after,
    base and proof. FILE may be - for standard input.

    \b
    onceproof todos import backlog.csv
    """
    text, target = options.read_text(file), current_target()
    _ = target.tasks  # pipelines are defined in their modules

    def read_beside(path: str) -> str:
        try:
            return options.read_text(str(Path(file).absolute().parent / path_in_tree(path)))
        except BadUsage as error:
            raise InvalidCall(error.message) from None

    try:
        rows = read_backlog(text, lambda: pipeline or _only_pipeline(target), read_beside)
        done = import_backlog(target.runtime.database, target.runtime.pipelines.intake, rows)
    except InvalidCall as error:
        raise InvalidCall(f"Nothing was added from {file}. {error}") from None
    if as_json:
        screen.as_json(done._asdict())
    else:
        before = f", and found {len(done.existing):,} added before" if done.existing else ""
        screen.say(f"Added {counted(len(done.added), 'todo')}{before}.")
        screen.say("See them: ", target.command("todos", "list"))


@todos.command()
@click.argument("key")
@click.option(
    "--may-break", multiple=True, metavar="TEST", help="It may stop passing. May be repeated."
)
@_proof
@options.by
@_waiting
def rejudge(key: str, wait: bool, timeout: float | None, as_json: bool, **terms: Any) -> None:
    """Judge a failed todo's commit again, under terms that you give. No worker runs.

    \b
    onceproof todos rejudge fix:81 --may-break tests/test_totals.py::test_old_rounding --wait
    """
    _check_waiting(wait, timeout)
    target = current_target()
    _ = target.tasks  # the pipeline says which queue it uses
    follow_up = target.runtime.todos.rejudge(todo_named(target, key), **terms)
    screen.say(f"{follow_up.key} judges the same commit again.", err=as_json)
    _go_on(target, follow_up.key, wait, timeout, as_json)


@todos.command()
@click.argument("key")
@_waiting
def start(key: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Start an open todo, such as the follow-up of one that failed.

    \b
    onceproof todos start fix:81:follow-up --wait
    """
    _check_waiting(wait, timeout)
    target = current_target()
    _ = target.tasks  # the pipeline says which queue it uses
    before = target.runtime.pipelines.inspection.summary(todo_named(target, key))
    if wait and before.state is TodoState.DONE:  # a script cannot know that it came too late
        _go_on(target, before.key, wait, timeout, as_json)
        return
    if before.state.is_final:
        instead = f" Start its follow-up, {before.follow_up}." if before.follow_up else ""
        raise Refusal(f"{before.key!r} is {before.state} for good.{instead}")
    target.runtime.todos.start(before.key)
    said = f"waits for {before.waits_for}" if before.waits_for else "has begun"
    screen.say(f"{before.key} {said}." if before.runs else f"Started {before.key}.", err=as_json)
    _go_on(target, before.key, wait, timeout, as_json)


@todos.command("list")
@click.option(
    "--state",
    type=click.Choice(list(map(str, TodoState))),
    metavar="STATE",
    help=", ".join(TodoState),
)
@click.option("--pipeline", metavar="NAME", help="Only those of this pipeline.")
@click.option("--search", metavar="TEXT", help="The key or the title holds this.")
@options.since
@options.limit
@options.after
@options.json_flag
def list_(
    state: str | None,
    pipeline: str | None,
    search: str | None,
    since: datetime | None,
    limit: int,
    after: str | None,
    as_json: bool,
) -> None:
    """List todos, newest first.

    \b
    onceproof todos list --state failed --since 7d
    """
    inspection = current_target().runtime.pipelines.inspection
    found, rest = paging.read_pages(
        lambda size, mark: inspection.summaries(state, pipeline, since, size, mark, search),
        lambda each: each.key,
        limit,
        after,
    )
    if as_json:
        screen.as_json(shapes.todo(inspection.summary(each.key)) for each in found)
    elif found:
        todo_report.tell_list(found)
    else:
        screen.hint("No todo matches.")
    paging.tell_rest(rest)


@todos.command()
@click.argument("key")
@click.option("--diff", is_flag=True, help="Also print what the worker changed.")
@options.json_flag
def show(key: str, diff: bool, as_json: bool) -> None:
    """Show a todo's runs: their steps, evidence and verdicts.

    KEY may also be its title.

    \b
    onceproof todos show fix:81 --diff
    """
    target = current_target()
    key = todo_named(target, key)
    if as_json:
        _print_json(target, key)
    else:
        todo_report.tell(target, target.runtime.pipelines.inspection.summary(key), diff=diff)


@todos.command()
@click.argument("key")
@options.by
@options.json_flag
def cancel(key: str, by: str, as_json: bool) -> None:
    """End a todo, and the commands that it is running.

    \b
    onceproof todos cancel fix:81
    """
    target = current_target()
    todo = target.runtime.todos.cancel(todo_named(target, key), by)
    if todo.state.is_final and todo.state is not TodoState.CANCELLED:
        raise Refusal(f"{todo.key!r} is {todo.state} already, so nothing was changed.")
    if as_json:
        screen.as_json(shapes.todo(todo))
    else:
        screen.say(todo.key, ": ", todo.comments[-1].text)


@todos.command()
@click.argument("key")
@options.by
@options.yes
@options.dry_run
@options.json_flag
def forget(key: str, by: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Erase the text, output and diffs of a todo that has ended.

    Its verdicts and hashes stay, and its key stays used. Its follow-ups hold the same request, so
    they are erased too, and an open one is cancelled.

    \b
    onceproof todos forget fix:81
    """
    target = current_target()
    todo = target.runtime.pipelines.inspection.summary(todo_named(target, key))
    if not todo.state.is_final:
        raise Refusal(f"{todo.key!r} has not ended. Cancel it or let it end, then forget it.")
    screen.say(f"This will erase the text, output and diffs of {todo.key}, for good.", err=as_json)
    if todo.follow_up:
        screen.say(f"So too for {todo.follow_up}, which is cancelled if it is open.", err=as_json)
    if consent.is_given("Go on?", yes=yes, dry_run=dry_run):
        target.runtime.todos.forget(todo.key, by)
        screen.say(f"Erased {todo.key}. Its verdicts and hashes stay.", err=as_json)
    if as_json:
        _print_json(target, todo.key)


@todos.command()
@click.argument("key")
@click.option("--step", metavar="NAME", help="Only this step's, such as worker or verifier.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the todo has ended.")
@options.json_flag
def logs(key: str, step: str | None, follow: bool, as_json: bool) -> None:
    """Print what a todo's steps have printed, without secrets.

    With --follow, --json prints one piece on each line.

    \b
    onceproof todos logs fix:81 --follow
    """
    target = current_target()
    todo_watch.print_logs(target, todo_named(target, key), step, follow=follow, as_json=as_json)


def _go_on(target: Target, key: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    has_ended = target.runtime.pipelines.inspection.summary(key).state.is_final
    if not has_ended and not target.runtime.overview.status().relay_is_live:
        screen.hint("No worker seems to be up. The todo is recorded, and waits for one.")
    state = todo_watch.follow(target, key, timeout, quietly=as_json) if wait else None
    if as_json:
        _print_json(target, key)
    elif not wait and not has_ended:
        screen.say("Follow it: ", target.command("todos", "logs", key, options="--follow"))
    if state not in (None, TodoState.DONE):
        raise click.exceptions.Exit(1)


def _print_json(target: Target, key: str) -> None:
    todo = target.runtime.todos.get(key)
    screen.as_json(todo and shapes.todo(todo))


def _check_waiting(wait: bool, timeout: float | None) -> None:
    if timeout is not None and not wait:
        raise BadUsage("--timeout goes with --wait.")


def _params(whole: object, pairs: tuple[str, ...]) -> dict[str, object]:
    if not isinstance(whole, dict | None):
        raise BadUsage("""--params must be a JSON object, such as '{"month": 12}'.""")
    if not all(pair.find("=") > 0 for pair in pairs):
        raise BadUsage("Write --param as NAME=TEXT.")
    return {**(whole or {}), **dict(pair.split("=", 1) for pair in pairs)}


def _hidden_tests(given: tuple[str, ...]) -> dict[str, str]:
    files = {}
    for each in given:
        path, _, file = each.partition("=")
        try:
            path = path_in_tree(path)
        except InvalidCall as error:
            raise InvalidCall(f"{error} To read it from elsewhere, write PATH=FILE.") from None
        if path in files:
            raise BadUsage(f"The hidden test {path} is given twice.")
        files[path] = options.read_text(file or path)
    return files


def _only_pipeline(target: Target) -> str:
    names = sorted(target.runtime.pipelines.registry.all())
    if len(names) == 1:
        return names[0]
    if names:
        raise BadUsage(f"Say which with --pipeline: {', '.join(names)}.")
    raise BadUsage("No pipeline is defined here. Write onceproof.toml, or give --pipeline.")
