"""`onceproof status`."""

from collections import Counter
from functools import partial

import click

from ....jobs.admin.doctor import explained, listing
from ....jobs.admin.holds import Holds, Reason
from ....jobs.admin.overview import Cause, Count, Status
from ....jobs.base.escaping import quoted
from ....jobs.base.phrases import counted, span
from ....jobs.base.redaction import redact
from ....jobs.pipelines.values import TodoState
from ....jobs.snapshots import Group
from ....models.admin.counts import SCHEDULED
from ....models.outbox import MessageState
from ....models.states import State
from ..arguments import options
from ..output import group_report, paging, screen, shapes
from ..target import Target, current_target

_GROUPS, _MOST_CAUSES = 8, 10
_CAUSES = {
    False: "Unknown outcomes, which may or may not have been applied",
    True: "Workflows in which an undo has failed, so that its step may still stand",
}
_OUTBOX: dict[str, str] = {
    MessageState.DUE: "to publish",
    MessageState.SENT: "in the broker",
    MessageState.TAKEN: "in hand",
    MessageState.PARKED: "parked",
    MessageState.HELD: "held",
    MessageState.KEPT: "kept for a decision",
    SCHEDULED: "scheduled for later",
}


@click.command()
@click.option("--exact", is_flag=True, help="Count every row, where large counts are estimated.")
@options.json_flag
def status(exact: bool, as_json: bool) -> None:
    """Show what there is, and what needs a person.

    \b
    onceproof -A shop status
    """
    target = current_target()
    runtime = target.runtime
    now = runtime.overview.status(exactly=exact)
    causes = runtime.overview.causes(limit=_MOST_CAUSES + 1)
    causes, has_more_causes = causes[:_MOST_CAUSES], len(causes) > _MOST_CAUSES
    todos: Counter[str] = Counter(dict.fromkeys(map(str, TodoState), 0))
    for (_, state), number in runtime.pipelines.inspection.counts().items():
        todos[state] += number
    groups, more_groups = paging.read_pages(
        partial(runtime.overview.groups, unfinished=True), lambda each: each.key, _GROUPS, None
    )
    if as_json:
        listed = {"unfinished": list(map(shapes.group, groups)), "more": more_groups is not None}
        more = {"more_unknown_causes": has_more_causes, "groups": listed}
        screen.as_json({**_shape(now, causes, todos), **more})
        return
    screen.table(
        [
            (screen.styled(name, bold=True), text)
            for name, text in (
                ("Operations", _counts(now.operations)),
                ("Waiting", _waiting(now)),
                ("Todos", _counts({state: Count(number) for state, number in todos.items()})),
                ("Reviews", f"{now.open_reviews:,} open"),
                ("Outbox", _outbox(now)),
                ("Relay", _relay(now)),
            )
            if text
        ],
        whole=True,
    )
    _tell_held(now.held)
    if now.stuck:
        screen.heading("Stuck")
        screen.table([(redact(explained(each)),) for each in now.stuck], indent="  ", whole=True)
    if groups:
        screen.heading("Unfinished groups")
        group_report.table(groups, indent="  ")
        if more_groups:
            screen.say("  and more")
    for is_failed_undo, heading in _CAUSES.items():
        if rows := [_cause_row(it) for it in causes if it.is_failed_undo is is_failed_undo]:
            screen.heading(heading)
            screen.table(rows, ("count", "task", "from", "to", "error"), indent="  ")
    if has_more_causes:
        screen.say("  and more")
    screen.commands(_next(target, now, causes, todos) + _next_for_groups(target, groups))


def _tell_held(held: Holds) -> None:
    for title, name, holds in (
        ("Held tasks", "task", held.tasks),
        ("Rate keys that are throttled or have a line", "rate key", held.rate_keys),
    ):
        rows = [
            (it.amount, it.name, screen.state(it.reason), it.why(screen.moment)) for it in holds
        ]
        if rows:
            screen.heading(title)
            screen.table(rows, ("waiting", name, "reason", ""), indent="  ", whole=True)
    if held.rate_keys and held.unlisted_keys:
        screen.say("  ", held.unlisted_keys)


def _counts(counts: dict[str, Count]) -> screen.Styled:
    said = [f"{_number(n)} {screen.state(state)}" for state, n in counts.items() if n.number]
    return screen.Styled(", ".join(said) or "none")


def _waiting(now: Status) -> str:
    said = [
        f"{_number(count)} {kind.removesuffix('s' * (count.number == 1))}"
        for kind, count in now.waiting.items()
        if count.number
    ]
    return f"{' and '.join(said)} of the pending, for a signal or a later time" if said else ""


def _number(count: Count) -> str:
    return f"{count.number:,}" if count.is_exact else f"about {float(f'{count.number:.2g}'):,.0f}"


def _outbox(now: Status) -> str:
    ages: dict[str, float | None] = {
        MessageState.DUE: now.oldest_due,
        MessageState.SENT: now.oldest_sent,
    }
    parts = [
        f"{_number(count)} {_OUTBOX[state]}"
        + ("" if (age := ages.get(state)) is None else f" (the oldest for {span(age)})")
        for state, count in now.outbox.items()
        if count.number
    ]
    return ", ".join(parts) or "empty"


def _relay(now: Status) -> str:
    if now.relay_seen is None:
        return screen.styled("none has ever run; start a worker", fg="red")
    if now.relay_is_live:
        return f"live on {now.relay_worker}"
    return screen.styled(f"none for {span(now.relay_seen)}; start a worker", fg="red")


def _cause_row(it: Cause) -> tuple[object, ...]:
    times = screen.moment(it.first_at), screen.moment(it.last_at)
    return f"{it.operations:,}", it.task, *times, it.example_error


def _next(
    target: Target, now: Status, causes: list[Cause], todos: Counter[str]
) -> list[tuple[str, str]]:
    choices = []
    for hold in now.held.tasks[:1]:
        if hold.reason is Reason.RESTORE:
            choices.append(("List what may have been applied", listing(hold, target.command)))
        choices.append(("Let the held task go on", target.command("resume", hold.name)))
    if causes:
        commonest = f"--state outcome_unknown --task {quoted(causes[0].task)}"
        if error_type := causes[0].error_type:
            commonest += f" --error-type={quoted(error_type)}"
        choices += [
            ("See one, and how to settle it", target.command("ops", "show", causes[0].example_key)),
            ("List those like it", target.command("ops", "list", options=commonest)),
            ("Settle many at once", target.command("ops", "resolve", options="--help")),
        ]
    for key in [each.example_key for each in now.stuck if each.example_key][:1]:
        choices.append(("See one that is stuck", target.command("ops", "show", key)))
    if now.open_reviews:
        waiting = counted(now.open_reviews, "open review")
        choices.append((f"Decide {waiting}", target.command("reviews", "list")))
    if now.operations[State.FAILED].number:
        failed = target.command("ops", "list", options="--state failed")
        choices.append(("List the failed operations", failed))
    if todos[TodoState.OPEN]:
        unstarted = target.command("todos", "list", options="--state open")
        choices.append(("List the todos that wait to be started", unstarted))
    if now.stuck or not now.relay_is_live:
        choices.append(("Check the set-up", target.command("doctor")))
    return choices


def _next_for_groups(target: Target, groups: list[Group]) -> list[tuple[str, str]]:
    if len(groups) > 1:
        return [
            ("List unfinished groups", target.command("groups", "list", options="--unfinished"))
        ]
    return [("See the group", target.command("groups", "show", each.key)) for each in groups]


def _shape(now: Status, causes: list[Cause], todos: Counter[str]) -> shapes.Shape:
    counts = {"operations": now.operations, "waiting": now.waiting, "outbox": now.outbox}
    return {
        "at": shapes.time(now.at),
        "operations": {state: count.number for state, count in now.operations.items()},
        "waiting": {kind: count.number for kind, count in now.waiting.items()},
        "todos": dict(todos),
        "reviews": {"open": now.open_reviews},
        "outbox": {
            **{state: count.number for state, count in now.outbox.items()},
            "oldest_due_seconds": now.oldest_due,
            "oldest_sent_seconds": now.oldest_sent,
        },
        "relay": {
            "live": now.relay_is_live,
            "worker": now.relay_worker,
            "seconds_since_seen": now.relay_seen,
        },
        "held": {
            "tasks": list(map(shapes.hold, now.held.tasks)),
            "rate_keys": list(map(shapes.hold, now.held.rate_keys)),
            "rate_key_counts": now.held.key_counts,
            "all_counted": now.held.are_all_keys_counted,
        },
        "stuck": [shapes.plain(each._asdict()) for each in now.stuck],
        "unknown_causes": [
            {
                **cause._asdict(),
                "failed_undo": cause.is_failed_undo,
                "first_at": shapes.time(cause.first_at),
                "last_at": shapes.time(cause.last_at),
            }
            for cause in causes
        ],
        "estimated": [
            f"{table}.{state}"
            for table, by_state in counts.items()
            for state, count in by_state.items()
            if not count.is_exact
        ],
    }
