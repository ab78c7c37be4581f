"""`onceproof ops`."""

from contextlib import nullcontext
from typing import Any

import click

from ....jobs.admin.as_seen import Seen, unchanged_operation
from ....jobs.admin.ask_reconcile import ask_reconcile
from ....jobs.admin.operations import OUTCOMES
from ....jobs.admin.signalling import send_signal
from ....jobs.errors import StaleDecision
from ....jobs.snapshots import Operation
from ....models.states import FINAL_STATES, State
from ..arguments import options
from ..arguments.naming import operation_named
from ..arguments.selection import Filters, Selection, filters
from ..changes import Change, carry_out, change_options
from ..output import operation_report, paging, screen, shapes
from ..output.failures import BadUsage, Refusal
from ..target import Target, current_target

_RESOLVING = {
    "applied": ("as applied", "Each becomes succeeded for good, and is not run again."),
    "not_applied": ("as not applied", "Each becomes failed; `ops retry` can run it later."),
    "run_again": ("to be run again", "Any that was applied after all will be applied twice."),
}
_keys = click.argument("keys", nargs=-1, metavar="[KEY]...")


@click.group()
def ops() -> None:
    """Look at operations, and decide about them.

    \b
    onceproof -A shop ops list --state outcome_unknown
    onceproof -A shop ops search 58213
    onceproof -A shop ops show charge:7
    """


@ops.command("list")
@filters
@options.limit
@options.after
@options.json_flag
def list_(limit: int, after: str | None, as_json: bool, **given: Any) -> None:
    """List operations, newest first; with --prefix, by key.

    \b
    onceproof -A shop ops list --state outcome_unknown --task charge --since 2h
    onceproof -A shop ops list --prefix charge:7 --json
    """
    target = current_target()
    criteria = Filters(**given).criteria(target)
    found, rest = paging.read_pages(
        lambda size, mark: target.runtime.overview.find(criteria, size, mark),
        lambda each: each.key,
        limit,
        after,
    )
    _print(target, found, as_json)
    paging.tell_rest(rest)


@ops.command()
@click.argument("text")
@options.limit
@options.json_flag
def search(text: str, limit: int, as_json: bool) -> None:
    """Find operations by a part of their key, a provider key or a Celery id.

    \b
    onceproof -A shop ops search 58213
    onceproof -A shop ops search ann@example.com --json
    """
    if not text.strip():
        raise BadUsage("Say what to search for, such as an order id.")
    target = current_target()
    found = target.runtime.overview.search(text, limit + 1)
    _print(target, found[:limit], as_json)
    if len(found) > limit:
        screen.hint("There are more. Raise --limit, or give more of the key.")


def _print(target: Target, found: list[Operation], as_json: bool) -> None:
    if as_json:
        screen.as_json(map(shapes.operation, target.runtime.overview.in_full(found)))
    elif found:
        header = ("key", "task", "state", "attempts", "updated", "wait, error or result")
        screen.table(map(_row, found), header)
    else:
        screen.hint("No operation matches.")


def _row(it: Operation) -> tuple[object, ...]:
    ending = shapes.why(it) or ("" if it.result is None else shapes.spelled(it.result))
    return it.key, it.task, screen.state(it.state), it.attempt, screen.ago(it.updated_at), ending


@ops.command()
@click.argument("key")
@click.option("--tracebacks", is_flag=True, help="Print every traceback, not only the latest.")
@options.json_flag
def show(key: str, tracebacks: bool, as_json: bool) -> None:
    """Tell one operation's history, and what you can do next.

    KEY may also be its provider key, or the id that Flower shows for its first call.

    \b
    onceproof -A shop ops show charge:7
    """
    target = current_target()
    told = target.runtime.overview.history(operation_named(target, key).key)
    if as_json:
        screen.as_json(operation_report.shape(target, told))
    else:
        operation_report.tell(target, told, every_traceback=tracebacks)


@ops.command()
@click.argument("key")
@click.argument("name")
@click.argument("argument", required=False, metavar="[JSON]")
@click.option("--data", metavar="JSON", help="What the workflow's wait returns.")
@options.by
@options.json_flag
def signal(
    key: str, name: str, argument: str | None, data: str | None, by: str, as_json: bool
) -> None:
    """Send a signal to a workflow, before or after it begins to wait.

    A repeat changes nothing. The exit status is 1 if the wait has timed out or the workflow has
    ended.

    \b
    onceproof -A shop ops signal checkout:7 paid
    onceproof -A shop ops signal checkout:7 paid --data '{"id": "ch_81"}'
    """
    given = [text for text in (argument, data) if text is not None]
    if len(given) > 1:
        raise BadUsage("Give the data once: after the name, or with --data.")
    try:
        value = options.json_value(given[0]) if given else None
    except ValueError as error:
        raise BadUsage(f"The data was not sent: {error}") from None
    target = current_target()
    runtime, key = target.runtime, operation_named(target, key).key
    sent = send_signal(runtime.database, runtime.operations, key, name, value, by, screen.moment)
    if as_json:
        screen.as_json(sent._asdict())
    if sent.outcome == "late":
        raise Refusal(sent.message)
    if not as_json:
        screen.say(sent.message)


@ops.command()
@click.argument("words", nargs=-1, metavar="[KEY]... OUTCOME")
@click.option(
    "--result", type=options.json_value, metavar="JSON", help="What callers get, if applied."
)
@change_options
def resolve(words: tuple[str, ...], result: object, by: str, **given: Any) -> None:
    """Settle unknown outcomes and failed undos.

    \b
    OUTCOME is one of:
      applied      it happened; the operation is succeeded
      not_applied  it did not happen; the operation is failed
      run_again    it did not happen, or a repeat is harmless; it runs again

    For an undo, applied means that it was done by hand, and not_applied lets its step stand.

    \b
    onceproof -A shop ops resolve charge:7 applied --result '{"id": "ch_81"}'
    onceproof -A shop ops resolve --keys-from charged.txt applied
    onceproof -A shop ops resolve --task charge --since 2h run_again --dry-run
    """
    outcome = words[-1].replace("-", "_") if words else None
    if outcome not in OUTCOMES:
        raise BadUsage(f"End with the outcome, which is one of: {', '.join(OUTCOMES)}.")
    if result is not None and outcome != "applied":
        raise BadUsage("Only the outcome applied takes a --result.")
    how, caution = _RESOLVING[outcome]
    is_by_name = outcome == "applied" and bool(words[:-1] or given.get("keys_from"))
    change = Change(
        action="resolve",
        states=[State.OUTCOME_UNKNOWN],
        intent=f"This will settle {{them}} {how}",
        outcome=f"Settled {{them}} {how}",
        caution=caution,
        apply=lambda target, it: target.runtime.operations.resolve(it, outcome, by, result).state,
        sometimes={State.FAILED: "an undo that has failed"}
        # Only by name: a filter that is meant for unknowns must not take these too.
        | ({State.PENDING: "one that is held after a restore"} if is_by_name else {}),
        choice=outcome,
        always_asks=True,
        with_steps=True,
    )
    _run(change, keys=words[:-1], **given)


@ops.command()
@_keys
@change_options
def retry(by: str, **given: Any) -> None:
    """Run failed operations and failed undos again.

    \b
    onceproof -A shop ops retry charge:7
    onceproof -A shop ops retry --task charge --error "rate limit" --since 1d
    """
    change = Change(
        action="retry",
        states=[State.FAILED],
        intent="This will run {them} again",
        outcome="Retried {them}",
        apply=lambda target, it: target.runtime.operations.retry(it, by).state,
        sometimes={State.OUTCOME_UNKNOWN: "a workflow whose undo has failed"},
    )
    _run(change, **given)


@ops.command()
@_keys
@change_options
def cancel(by: str, **given: Any) -> None:
    """End operations that wait, and ask running ones to stop.

    One that may have reached the outside never becomes cancelled. A workflow that has begun is
    undone and ends aborted. So is a failed one whose steps still stand.

    \b
    onceproof -A shop ops cancel charge:7
    onceproof -A shop ops cancel --task newsletter --state pending
    """

    def apply(target: Target, it: Operation) -> State:
        # A backlog may move on after the preview. But a colleague's approval must not be undone.
        seen, runtime = Seen(it.key, it.task_id, it.revision), target.runtime
        is_in_review = it.state is State.AWAITING_REVIEW
        with (
            unchanged_operation(runtime.database, seen)
            if is_in_review
            else nullcontext() as session
        ):
            now = runtime.operations.cancel(it.key, by, session=session)
        if now.state is State.SUCCEEDED:
            raise StaleDecision(f"{it.key!r} succeeded before it could be cancelled.")
        return now.state

    change = Change(
        action="cancel",
        states=[State.PENDING, State.AWAITING_REVIEW, State.RUNNING],
        intent="This will cancel {them}",
        outcome="Asked {them} to stop",
        caution="A cancelled key stays used. One that is running may still succeed.",
        apply=apply,
        done_in=[State.CANCELLED, State.ABORTED],
        sometimes={State.FAILED: "a failed workflow with steps to undo"},
        notes={State.PENDING: "A workflow is pending while it is undone, and then ends aborted."},
    )
    _run(change, **given)


@ops.command()
@_keys
@change_options
def reconcile(by: str, **given: Any) -> None:
    """Have `reconcile` asked about unknown outcomes, now.

    \b
    onceproof -A shop ops reconcile charge:7
    onceproof -A shop ops reconcile --all
    """

    def apply(target: Target, it: Operation) -> State:
        definition = getattr(target.tasks.get(it.task), "_definition", None)
        has_one = definition is not None and definition.policy.reconciles
        ask_reconcile(target.runtime.database, it.key, by, task_has_one=has_one)
        return it.state

    change = Change(
        action="reconcile",
        states=[State.OUTCOME_UNKNOWN],
        intent="This will have reconcile asked about {them}",
        outcome="A worker will ask about {them}",
        caution='Each that it finds "not applied" runs again.',
        apply=apply,
        with_steps=True,
    )
    _run(change, **given)


@ops.command()
@_keys
@change_options
def forget(by: str, **given: Any) -> None:
    """Erase the data of operations that have ended.

    That is their arguments, results and errors. Each key stays used, so no duplicate runs.

    \b
    onceproof -A shop ops forget charge:7
    onceproof -A shop ops forget --prefix customer:81:
    """
    change = Change(
        action="forget",
        states=[State.FAILED, *sorted(FINAL_STATES)],
        intent="This will erase the arguments, result and errors of {them}",
        outcome="Erased the data of {them}",
        caution="This cannot be undone, and a failed one can no longer be retried.",
        apply=lambda target, it: target.runtime.operations.forget(it.key, by).state,
    )
    _run(change, **given)


def _run(change: Change, *, yes: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    carry_out(change, Selection(**given), yes=yes, dry_run=dry_run, as_json=as_json)
