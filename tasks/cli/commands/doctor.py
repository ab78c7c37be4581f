"""`onceproof doctor`."""

from dataclasses import asdict

import click

from ....jobs.admin import doctor as checks
from ....jobs.admin.doctor import Finding, Level
from ....jobs.base.phrases import counted
from ....jobs.base.redaction import redact
from ....jobs.errors import SetupError
from .. import cluster
from ..arguments import options
from ..output import screen
from ..sandboxes import sandboxes
from ..target import Target, current_target

CHECKS = (
    *("settings", "postgres", "migrations", "durability", "replicas", "vacuum", "relay", "outbox"),
    *("late-results", "unknowns", "broker", "leases", "result-backend", "eviction", "workers"),
    *("pipelines", "tasks", "queues", "messages", "payloads", "holds", "restore", "sandbox"),
)


@click.command()
@click.option(
    "--ignore",
    type=click.Choice(CHECKS),
    multiple=True,
    metavar="CHECK",
    help="Leave out a check whose risk you accept. May be repeated.",
)
@click.option(
    "--timeout",
    type=options.patience,
    default="2",
    metavar="SECONDS",
    help="How long workers get to answer.  [default: 2]",
)
@options.json_flag
def doctor(ignore: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Check what will hurt later, and say how to fix it.

    The exit status is 1 if there is a problem. A note does not count.

    \b
    onceproof -A shop doctor
    onceproof -A shop doctor --ignore replicas --json
    """
    findings = [
        Finding(each.check, each.level, redact(each.message), each.fix)
        for each in _examine(current_target(), timeout)
        if each.check not in ignore
    ]
    problems = sum(each.level is Level.PROBLEM for each in findings)
    if as_json:
        screen.as_json({"ok": not problems, "checks": [asdict(each) for each in findings]})
    else:
        rows: list[tuple[str, str, str]] = []
        for each in findings:
            rows.append((screen.state(each.level), each.check, each.message))
            rows += [("", "", f"Fix: {each.fix}")] if each.fix else []
        screen.table(rows, whole=True)
        screen.heading(f"{counted(problems, 'problem')}." if problems else "All is well.")
    if problems:
        raise click.exceptions.Exit(1)


def _examine(target: Target, timeout: float) -> list[Finding]:
    try:
        _ = target.tasks  # pipelines are defined in their modules
        runtime = target.runtime
        runtime.pipelines.registry.all()
        confined = list(sandboxes(runtime.settings))
    except SetupError as error:
        return [Finding("settings", Level.PROBLEM, str(error))]
    findings = checks.reach(runtime.database, target.command)
    has_database = all(each.level is not Level.PROBLEM for each in findings)
    stuck = runtime.overview.stuck(everything=True) if has_database else []
    if has_database:
        findings += checks.examine(runtime.database, runtime.overview, stuck, target.command)
    servers = cluster.Servers(runtime)
    broker = servers.broker()
    findings += [broker, servers.leases(), servers.result_backend(), *servers.eviction()]
    if has_database and broker.level is Level.OK:
        findings += cluster.workers(runtime, timeout, stuck)
    # If some worker knows each pipeline, a run that another one turned away is soon mended.
    is_served = any(each.check == "pipelines" and each.level is Level.OK for each in findings)
    if has_database and not is_served:
        findings += checks.turned_away(runtime.database, target.command)
    return findings + confined
