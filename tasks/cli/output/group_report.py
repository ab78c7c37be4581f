"""How a group reads on a terminal."""

from collections.abc import Sequence

from ....jobs.admin.overview import NEED_A_PERSON
from ....jobs.base.escaping import quoted
from ....jobs.base.redaction import redact
from ....jobs.snapshots import Group
from ....models.states import State
from ..target import Target
from . import screen

_BAR = 20
_SHOWN = 5


def table(groups: Sequence[Group], indent: str = "") -> None:
    rows = [(it.key, _progress(it), screen.ago(it.created_at), _counts(it)) for it in groups]
    screen.table(rows, ("key", "ended", "created", "members"), indent=indent)


def tell(target: Target, group: Group) -> None:
    screen.say(screen.styled(group.key, bold=True))
    screen.fields(
        [
            ("Ended", _progress(group)),
            ("Members", _counts(group)),
            ("Then", _then(target, group)),
            ("Created", screen.when(group.created_at)),
        ]
    )
    if waiting := target.runtime.overview.needing_a_person(group, _SHOWN):
        screen.heading("Members that need a person")
        rows = [(it.key, it.task, screen.state(it.state), redact(it.error or "")) for it in waiting]
        screen.table(rows, indent="  ")
        if (rest := sum(group.counts[state] for state in NEED_A_PERSON) - len(waiting)) > 0:
            screen.say(f"  and {rest:,} more")
    screen.commands(_next(target, group))


def _progress(group: Group) -> str:
    """The bar is full only when all have ended."""
    filled = _BAR * group.ended // group.total if group.total else _BAR * group.closed
    return f"[{'#' * filled:.<{_BAR}}] {group.ended:,} of {group.total:,}"


def _counts(group: Group) -> screen.Styled:
    said = [f"{n:,} {screen.state(state)}" for state, n in group.counts.items() if n]
    return screen.Styled(", ".join(said) or "none")


def _then(target: Target, group: Group) -> str:
    if group.then_key is None:
        return "runs when all have ended" if group.closed else "none yet, so members may be added"
    operation = target.runtime.operations.get(group.then_key)
    said = f"{group.then_key} ({operation.state if operation else 'dropped'})"
    return f"{said}. {operation.waits_for}" if operation and operation.waits_for else said


def _next(target: Target, group: Group) -> list[tuple[str, str]]:
    def members(command: str, options: str = "") -> str:
        return target.command("ops", command, options=f"--group={quoted(group.key)} {options}")

    choices = [
        (f"List those that are {state}", members("list", f"--state {state}"))
        for state in NEED_A_PERSON
        if group.counts[state]
    ]
    if group.counts[State.FAILED]:
        choices.append(("See what a retry would run", members("retry", "--dry-run")))
    if group.then_key is not None:
        choices.append(("See what followed", target.command("ops", "show", group.then_key)))
    return choices or [("List its members", members("list").rstrip())]
