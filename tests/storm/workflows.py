"""What a workflow promises, held against what happened outside. Pure."""

from typing import NamedTuple

TIMED_OUT = "timed out"  # what a body has heard in place of a signal


class Step(NamedTuple):
    name: str
    effect: str
    has_undo: bool = False
    retries: bool = False  # by itself


def undo_of(key):
    return f"{key}#undo"


def wrong_undoing(state, undoable, applied):
    """Each breach. `applied` has one workflow's effects, in order; `undoable`, its steps' keys."""
    undone = [key.removesuffix("#undo") for key in applied if key.endswith("#undo")]
    for key in undone:
        if key not in applied[: applied.index(undo_of(key))]:
            yield f"{key} was undone without having been applied"
    if undone and (late := set(applied[applied.index(undo_of(undone[0])) :]) - _undos(undone)):
        yield f"{sorted(late)} started after undoing had begun"
    due = [key for key in reversed(applied) if key in undoable]
    made = [key for key in undone if key in due]
    if made != due[: len(made)]:
        yield f"{made} were undone out of turn, which is {due}"
    if state in ("aborted", "failed") and (standing := [key for key in due if key not in made]):
        yield f"it is {state}, and {standing} still stand"
    if state == "succeeded" and undone:
        yield f"it is succeeded, and {undone} were undone"


def wrong_hearing(signals, heard):
    """Each breach. `signals` has what `signal()` said to each data, or None if it raised."""
    made = [data for data, answer in signals.items() if answer]
    if len(made) > 1:
        yield f"each of the signals {made} was said to be the first"
    if len(heard) > 1:
        yield f"its replays heard different things: {sorted(map(str, heard))}"
    if made and heard - {made[0]}:
        yield f"the signal {made[0]!r} was lost: the body heard {sorted(map(str, heard))}"
    for data in heard - {TIMED_OUT}:
        if signals.get(data, False) is False:
            yield f"the body heard {data!r}, which was not delivered"


def _undos(keys):
    return set(map(undo_of, keys))
