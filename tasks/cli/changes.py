"""A change to one operation or to many: the preview, the question, the work and the tally."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import click

from ...jobs.base.phrases import counted, either
from ...jobs.errors import InvalidCall, NotFound, StaleDecision
from ...jobs.snapshots import Operation
from ...models.states import State
from . import consent
from .arguments import options
from .arguments.selection import Selection, in_bulk
from .output import screen, shapes
from .output.failures import BadUsage
from .target import Target, current_target

_SHOWN = 10

change_options = options.together(
    in_bulk, options.by, options.yes, options.dry_run, options.json_flag
)


@dataclass(frozen=True, kw_only=True)
class Change:
    action: str
    states: Sequence[State]  # what it applies to
    intent: str  # what will be done to {them}
    outcome: str  # what was done to {them}
    # Gets the operation as it was previewed, and returns its new state.
    apply: Callable[[Target, Operation], State]
    caution: str | None = None
    done_in: Sequence[State] = ()  # a repeat finds it so, which is no refusal
    # It also applies to some workflows or steps in these states, each with the words for which.
    sometimes: Mapping[State, str] = field(default_factory=dict)
    choice: str | None = None  # its name among an operation's actions, if that is not `action`
    notes: Mapping[State, str] = field(default_factory=dict)  # on the states that it leads to
    always_asks: bool = False
    with_steps: bool = False


@dataclass
class EventCounter:
    changed: dict[str, str] = field(default_factory=dict)  # the state now, by key
    refused: dict[str, str] = field(default_factory=dict)  # why, by key


def carry_out(
    change: Change, selection: Selection, *, yes: bool, dry_run: bool, as_json: bool
) -> None:
    if selection.keys_from == "-" and not (yes or dry_run):
        raise BadUsage("Standard input holds the keys, so pass --dry-run or --yes.")
    target, tally = current_target(), EventCounter()
    chosen, cautions = _choose(change, selection, target, tally)
    asks = change.always_asks or selection.is_bulk
    if chosen and (asks or dry_run):
        _preview(change, chosen, len(tally.refused), is_whole=dry_run, err=as_json)
        for caution in cautions:
            screen.say(screen.styled(caution, fg="yellow"), err=as_json)
    try:
        if not chosen:
            why = "." if tally.refused else f": no match is {either(change.states)}."
            screen.hint(f"Nothing to {change.action}{why}")
        elif consent.is_given("Go on?", yes=yes or not asks, dry_run=dry_run):
            _apply(change, target, chosen, tally, is_bulk=selection.is_bulk)
    finally:  # also after Ctrl-C or an outage, to say how far it got
        if not as_json:
            _report(change, tally)
        elif tally.changed or sys.exception() is None:
            screen.as_json(_shape(change, chosen, tally, dry_run))
    if tally.refused:
        raise click.exceptions.Exit(1)


def _choose(
    change: Change, selection: Selection, target: Target, tally: EventCounter
) -> tuple[list[Operation], list[str]]:
    """Those that it applies to, and what to know first. A preview promises nothing else."""
    in_any_case = (*change.states, *change.done_in)
    found = selection.find(
        target, change.states, list(change.sometimes), with_steps=change.with_steps
    )
    choice = change.choice or change.action
    allowed, objections, cautions = set(), {}, {}
    for case in target.runtime.overview.cases(found):
        key = case.record.key
        if choice in case.actions:
            allowed.add(key)
        objections[key] = case.objection(choice)
        special = case.choices.get(choice)
        cautions[key] = f"{special.label}. {special.meaning}" if special else change.caution
    fitting = []
    for each in found:
        if each.state in in_any_case or each.key in allowed:
            fitting.append(each)
        elif selection.is_by_name:
            needed = either(change.states) + "".join(
                f", or {it}" for it in change.sometimes.values()
            )
            reason = f"{each.key!r} is {each.state}, and {change.action} is only for {needed}."
            _refuse(each, reason, selection, tally)
    # A parent goes on by itself when its steps are settled.
    stems = {each.key[:at]: each for each in fitting for at in _marks(each.key)}
    chosen = []
    for each in fitting:
        if change.with_steps and each.key in stems and stems[each.key].task_id == each.task_id:
            continue
        if objection := objections.get(each.key):
            _refuse(each, objection, selection, tally)
        else:
            chosen.append(each)
    said = dict.fromkeys(cautions.get(each.key, change.caution) for each in chosen)
    lead = "For some: " if len(said) > 1 else ""
    return chosen, [it if it == change.caution else lead + it for it in said if it]


def _refuse(it: Operation, reason: str, selection: Selection, tally: EventCounter) -> None:
    if not selection.is_bulk:
        raise StaleDecision(reason)
    tally.refused[it.key] = reason


def _marks(key: str) -> list[int]:
    return [at for at, character in enumerate(key) if character == "#"]


def _preview(
    change: Change, chosen: list[Operation], skipped: int, *, is_whole: bool, err: bool
) -> None:
    screen.say(change.intent.format(them=counted(len(chosen), "operation")), ":", err=err)
    shown = chosen if is_whole else chosen[:_SHOWN]
    rows = [(it.key, it.task, screen.state(it.state), shapes.why(it)) for it in shown]
    screen.table(rows, indent="  ", err=err)
    if len(shown) < len(chosen):
        screen.say(f"  and {len(chosen) - len(shown):,} more; --dry-run lists all.", err=err)
    if len(chosen) > _SHOWN:
        tasks = Counter(each.task for each in chosen).most_common()
        screen.say("By task: ", ", ".join(f"{name} {n:,}" for name, n in tasks), err=err)
    if skipped:
        screen.say(f"{skipped:,} more do not allow this, and will be left alone.", err=err)


def _apply(
    change: Change, target: Target, chosen: list[Operation], tally: EventCounter, *, is_bulk: bool
) -> None:
    with screen.progress(change.action, len(chosen)) as advance:
        for each in chosen:
            try:
                tally.changed[each.key] = change.apply(target, each)
            except (StaleDecision, InvalidCall, NotFound) as refusal:
                if not is_bulk:
                    raise
                tally.refused[each.key] = str(refusal)
            advance()


def _report(change: Change, tally: EventCounter) -> None:
    states = Counter(tally.changed.values()).most_common()
    if len(tally.changed) == 1:
        them = repr(next(iter(tally.changed)))
        screen.say(change.outcome.format(them=them), ". It is ", screen.state(states[0][0]), ".")
    elif states:
        them = counted(len(tally.changed), "operation")
        now = ", ".join(f"{number:,} {state}" for state, number in states)
        screen.say(change.outcome.format(them=them), f". Now: {now}.")
    for state, note in change.notes.items():
        if state in tally.changed.values():
            screen.say(note)
    if tally.refused:
        screen.hint(f"Left alone: {counted(len(tally.refused), 'operation')}.")
        for reason in list(tally.refused.values())[:_SHOWN]:
            screen.hint(f"  {reason}")
        if len(tally.refused) > _SHOWN:
            screen.hint(f"  and {len(tally.refused) - _SHOWN:,} more; --json lists all.")


def _shape(change: Change, chosen: list[Operation], tally: EventCounter, dry_run: bool) -> object:
    return {
        "action": change.action,
        "dry_run": dry_run,
        "selected": [each.key for each in chosen],
        "changed": [{"key": key, "state": state} for key, state in tally.changed.items()],
        "refused": [{"key": key, "reason": reason} for key, reason in tally.refused.items()],
    }
