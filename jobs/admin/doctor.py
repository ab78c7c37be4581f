"""What will hurt later, as far as Postgres can tell. Each finding says how to mend it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC
from enum import StrEnum

from ...models.admin import diagnostics
from ...models.admin.diagnostics import ServerFacts
from ...models.migrations.versions import HEAD
from ...models.pipelines import runs
from ...models.postgres.database import Database
from ..base.escaping import quoted
from ..base.phrases import counted, in_utc, listed, span
from ..errors import OnceproofError, SetupError
from ..pipelines.flow.unserved import explain
from .holds import Hold, Holds, Reason
from .overview import Cause, Obstacle, Overview, Status, Stuck

# Spells a command line, from its words and its options.
Command = Callable[..., str]

_LATE_RESULTS_FOR = 7 * 86_400.0
_LONGEST_WAIT_FOR_RELAY = 60.0
_LONGEST_WAIT_IN_BROKER = 3_600.0
_OR_CANCEL = "or cancel them with `ops cancel --task`."
# The check that each obstacle belongs to, and its fix.
_REMEDIES = {
    Obstacle.NO_MESSAGE: (
        "messages",
        "Start an upgraded worker: its sweeper makes new ones.",
    ),
    Obstacle.UNPUBLISHED: ("outbox", "Mend the cause. The relay keeps trying."),
    Obstacle.UNSERVED_QUEUE: ("queues", "Start a worker with -Q {name}."),
    Obstacle.UNKNOWN_TASK: ("tasks", f"Deploy the task to the workers of its queue, {_OR_CANCEL}"),
    Obstacle.MISFIT: ("tasks", f"Deploy code that takes these arguments, {_OR_CANCEL}"),
    Obstacle.UNREADABLE: (
        "payloads",
        f"Give the workers the serialiser or type, with accept_content, {_OR_CANCEL}",
    ),
}


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    fix: str | None = None


def fine(check: str, message: str) -> Finding:
    return Finding(check, Level.OK, message)


def problem(check: str, message: str, fix: str) -> Finding:
    return Finding(check, Level.PROBLEM, message, fix)


def or_else(findings: Iterable[Finding], otherwise: Finding) -> list[Finding]:
    return list(findings) or [otherwise]


def reach(database: Database, command: Command) -> list[Finding]:
    """Nothing else can be asked of Postgres unless none of these is a problem."""
    address = database.server.address
    try:
        database.server.connect().close()
    except OnceproofError as error:
        cause, _, fix = str(error).rpartition(". ")
        return [problem("postgres", f"{cause}.", fix)]
    reached = fine("postgres", f"{address} answers.")
    try:
        version = diagnostics.schema_version(database)
    except SetupError as error:
        cause, _, fix = str(error).rpartition(". ")
        fix = command("migrate") if "migrate" in fix else fix
        return [reached, problem("migrations", f"{cause}.", fix)]
    if version > HEAD:
        newer = f"The schema is at {version}, and this code knows {HEAD}."
        return [reached, Finding("migrations", Level.NOTE, newer, "Upgrade Onceproof here.")]
    return [reached, fine("migrations", f"The schema {database.schema} is up to date.")]


def examine(
    database: Database, overview: Overview, stuck: list[Stuck], command: Command
) -> list[Finding]:
    facts, status = diagnostics.server_facts(database), overview.status()
    return [
        *or_else(durability(facts), fine("durability", "Commits are flushed to disk.")),
        replicas(facts),
        *vacuum(facts),
        relay(status),
        *or_else(outbox(status), fine("outbox", "No message is overdue.")),
        *(held_up(each, command) for each in stuck),
        *or_else(holds(status.held, command), fine("holds", "No task is held.")),
        late_results(diagnostics.late_results(database, _LATE_RESULTS_FOR), command),
        unknowns(status, overview.causes(), command),
    ]


def durability(facts: ServerFacts) -> Iterator[Finding]:
    if facts.is_standby or facts.is_read_only:
        message = "This server is a standby, or read-only, so nothing can be claimed."
        yield problem("durability", message, "Point database_url at the writable primary.")
    for name in ("fsync", "synchronous_commit", "full_page_writes"):
        if getattr(facts, name) == "off":
            yield problem(
                "durability",
                f"{name} is off, so commits are not durable: after a crash, an effect can repeat.",
                f"Set {name} = on in Postgres, and reload it.",
            )
    for table in facts.unlogged_tables:
        message = f"The table {table} is unlogged, so a crash empties it."
        yield problem("durability", message, f"ALTER TABLE {table} SET LOGGED")


def replicas(facts: ServerFacts) -> Finding:
    if not facts.replicas:
        return fine("replicas", "No replica is connected.")
    if facts.synchronous_standby_names and facts.synchronous_commit not in ("off", "local"):
        return fine("replicas", "Commits wait for a replica.")
    return problem(
        "replicas",
        f"Replication to {counted(facts.replicas, 'replica')} is asynchronous. "
        "A failover would forget the latest claims, and their effects could repeat.",
        "Set synchronous_standby_names, with synchronous_commit = on. "
        "If no replica is ever promoted, pass --ignore replicas.",
    )


def vacuum(facts: ServerFacts) -> Iterator[Finding]:
    if facts.autovacuum == "off":
        message = "autovacuum is off, so the outbox grows and the relay slows down."
        yield problem("vacuum", message, "Set autovacuum = on in Postgres, and reload it.")


def relay(status: Status) -> Finding:
    if status.relay_seen is None:
        message = "No relay has ever run here."
    elif status.relay_is_live:
        return fine("relay", f"{status.relay_worker} relayed {span(status.relay_seen)} ago.")
    else:
        message = f"No relay has run for {span(status.relay_seen)}."
    return problem(
        "relay",
        f"{message} Enqueued work waits, and lost attempts are not recovered.",
        "Start a Celery worker of this app: each one runs a relay. If one is up, read its log.",
    )


def outbox(status: Status) -> Iterator[Finding]:
    if (due := status.oldest_due or 0) > _LONGEST_WAIT_FOR_RELAY:
        yield problem(
            "outbox",
            f"A message has waited {span(due)} in the outbox.",
            "See that a worker is up, and that it can write to the broker.",
        )
    if (sent := status.oldest_sent or 0) > _LONGEST_WAIT_IN_BROKER:
        yield problem(
            "outbox",
            f"A message has waited {span(sent)} for a worker.",
            "See that a worker consumes its queue, or add workers.",
        )


def held_up(stuck: Stuck, command: Command) -> Finding:
    check, fix = _REMEDIES[stuck.obstacle]
    fix = fix.format(name=quoted(stuck.name))
    if stuck.example_key is not None:
        fix += f" See: {command('ops', 'show', stuck.example_key)}"
    return problem(check, explained(stuck), fix)


def explained(stuck: Stuck) -> str:
    calls = counted(stuck.number, "call")
    if stuck.obstacle is Obstacle.UNSERVED_QUEUE:
        return f"{calls} in the queue {stuck.name!r} cannot go on. No worker consumes it."
    return f"{calls} of {stuck.name!r} cannot go on. {stuck.error or 'The message is gone.'}"


def holds(held: Holds, command: Command) -> Iterator[Finding]:
    """Only a restore is a problem. The rest was asked for, or ends by itself."""
    for it in held.tasks:
        message = f"{it.name} is held, with {it.amount} waiting. {it.why(in_utc)}"
        resume = command("resume", it.name)
        if it.reason is Reason.RESTORE:
            fix = (
                f"Ask the provider which of these were applied: {listing(it, command)}  "
                f"Settle those with `ops resolve --keys-from FILE applied`, and then: {resume}"
            )
            yield problem("restore", message, fix)
        elif it.reason is Reason.BREAKER:
            fix = f"It goes on when a probe succeeds. To let all go at once: {resume}"
            yield Finding("holds", Level.NOTE, message, fix)
        else:
            yield Finding("holds", Level.NOTE, message, resume)
    for reason, what in ((Reason.THROTTLED, "Throttled"), (Reason.RATE, "With a line")):
        if number := held.key_counts[reason]:
            least = "" if held.are_all_keys_counted else "at least "
            some = [repr(it.name) for it in held.rate_keys if it.reason is reason][:1]
            example = "".join(f", such as {name}" for name in some)
            message = f"{what}: {least}{counted(number, 'rate key')}{example}."
            yield Finding("holds", Level.NOTE, message)


def listing(hold: Hold, command: Command) -> str:
    """The command that lists what a task's hold keeps waiting."""
    options = f"--state pending --task {quoted(hold.name)}"
    if hold.reason is Reason.RESTORE and hold.since:
        options += f" --until {hold.since.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    return command("ops", "list", options=options)


def late_results(keys: list[str], command: Command) -> Finding:
    if not keys:
        return fine("late-results", f"None in {span(_LATE_RESULTS_FOR)}.")
    return problem(
        "late-results",
        f"An attempt that had been given up succeeded after another took over: {listed(keys)}. "
        "The effect may have been applied twice.",
        f"Check with the provider, and raise lease_ttl if workers stall. "
        f"See: {command('ops', 'show', keys[0])}",
    )


def turned_away(database: Database, command: Command) -> Iterator[Finding]:
    """What workers have left word of, so it holds even while they are too busy to answer."""
    for idle in runs.turned_away(database):
        holdup = explain(idle)
        message = f"The todo {idle.todo_key!r} was turned away. {holdup.cause}"
        cancel = command("todos", "cancel", idle.todo_key)
        yield problem("pipelines", message, f"{holdup.fix} To cancel: {cancel}")


def unknowns(status: Status, causes: list[Cause], command: Command) -> Finding:
    if not (number := status.operations["outcome_unknown"].number):
        return fine("unknowns", "No outcome is unknown.")
    undos = sum(cause.operations for cause in causes if cause.is_failed_undo)
    of_undos = f" An undo has failed in {counted(undos, 'workflow')}." if undos else ""
    return Finding(
        "unknowns",
        Level.NOTE,
        f"{counted(number, 'unknown outcome')} to settle.{of_undos}",
        command("ops", "list", options="--state outcome_unknown"),
    )
