"""`onceproof prune`."""

from collections import Counter

import click

from ....jobs.admin.retention import Forecast
from ....jobs.base.phrases import counted
from ....models.states import State
from .. import consent
from ..arguments import options
from ..output import screen, shapes
from ..output.failures import BadUsage
from ..target import current_target

_USUAL_AGE = 30 * 86_400.0


@click.command()
@click.option(
    "--older-than",
    type=options.duration,
    metavar="AGE",
    help="How long ago it must have ended: 12h, 30d.  [default: the prune_after setting, or 30d]",
)
@click.option(
    "--drop-keys", is_flag=True, help="Delete the keys too, so that a late duplicate RUNS AGAIN."
)
@options.yes
@options.dry_run
@options.json_flag
def prune(
    older_than: float | None, drop_keys: bool, yes: bool, dry_run: bool, as_json: bool
) -> None:
    """Erase old arguments, results, errors, events, and the text of todos.

    Each key stays used, and unfinished work is left alone. A todo keeps its verdicts and
    hashes. It works in small batches, beside live traffic, and may be stopped at any time.

    \b
    onceproof -A shop prune --older-than 30d --dry-run
    onceproof -A shop prune --older-than 400d --drop-keys
    """
    if drop_keys and older_than is None:
        raise BadUsage("--drop-keys needs --older-than: an age that no duplicate can outlast.")
    runtime = current_target().runtime
    age = (runtime.settings.prune_after or _USUAL_AGE) if older_than is None else older_than
    forecast = runtime.retention.forecast(age, drop_keys=drop_keys)
    done: Counter[str] = Counter()
    if not (forecast.operations or forecast.events or forecast.todos or forecast.joins):
        screen.say(f"Nothing to prune from before {screen.moment(forecast.cutoff)}.", err=as_json)
    else:
        _preview(forecast, drop_keys, err=as_json)
        if consent.is_given("Go on?", yes=yes, dry_run=dry_run):
            done = _prune(forecast, drop_keys)
            screen.say(_summary(done, drop_keys), err=as_json)
    if as_json:
        screen.as_json(
            {
                "dry_run": dry_run,
                "before": shapes.time(forecast.cutoff),
                "selected": sum(forecast.operations.values()),
                "operations_erased": done["operations"],
                "todos_erased": done["todos"],
                "events_deleted": done["events"],
                "logs_deleted": done["logs"],
                "keys_dropped": done["keys"],
                "chords_erased": done["joins"],
                "groups_and_chords_dropped": done["dropped_joins"],
            }
        )


def _preview(forecast: Forecast, drop_keys: bool, *, err: bool) -> None:
    them = counted(sum(forecast.operations.values()), "operation")
    states = ", ".join(f"{number:,} {state}" for state, number in forecast.operations.items())
    verb = "delete, keys and all," if drop_keys else "erase the arguments, results and errors of"
    lines = [
        f"For work that ended before {screen.moment(forecast.cutoff)}, this will",
        f"  {verb} {them}" + (f" ({states})" if states else ""),
        f"  erase the text, output and diffs of up to {counted(forecast.todos, 'todo')}",
        f"  delete up to {counted(forecast.events, 'event')}",
    ]
    if forecast.joins and drop_keys:
        lines.append(f"  delete the groups and chords that have ended: {forecast.joins:,}")
    elif forecast.joins:
        lines.append(f"  erase the bodies of {counted(forecast.joins, 'failed chord')}")
    if forecast.operations.get(State.FAILED):
        lines.append("The failed ones can no longer be retried.")
    if drop_keys:
        lines.append(screen.styled("A call with one of these keys will run again.", fg="red"))
    for line in lines:
        screen.say(line, err=err)


def _prune(forecast: Forecast, drop_keys: bool) -> Counter[str]:
    retention = current_target().runtime.retention
    done: Counter[str] = Counter()
    with screen.progress("prune", forecast.events + forecast.todos) as advance:
        for batch in retention.prune(forecast.cutoff):
            done += batch
            advance(batch["examined"])
    if drop_keys:
        with screen.progress("drop keys", sum(forecast.operations.values())) as advance:
            for batch in retention.drop_keys(forecast.cutoff):
                done += batch
                advance(batch["keys"])
    return done


def _summary(done: Counter[str], drop_keys: bool) -> str:
    keys = f"Dropped {counted(done['keys'], 'key')}." if drop_keys else "Every key stays used."
    return (
        f"Erased the data of {counted(done['operations'], 'operation')} and "
        f"{counted(done['todos'], 'todo')}; deleted "
        f"{counted(done['events'], 'event')} and {counted(done['logs'], 'log')}. {keys}"
    )
