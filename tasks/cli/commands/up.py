"""`onceproof up`."""

from contextlib import suppress

import click

from ....config.local.interrupts import termination_as_interrupt
from ..target import current_target


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--flower-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Flower's port.  [default: 5555, or another if that is taken]",
)
@click.argument("worker_options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def up(context: click.Context, flower_port: int | None, worker_options: tuple[str, ...]) -> None:
    """Run your app on a private Postgres and Redis, with a worker and Flower.

    With no -A, it serves the onceproof.toml in this folder. The data stays in .onceproof/local.
    Flower asks for the login that is shown at the start.
    Ctrl-C stops everything. Any other option goes to `celery worker`.

    \b
    onceproof -A myapp up
    onceproof -A myapp up --concurrency=8 --beat
    """
    from ...local.serve import serve

    with suppress(KeyboardInterrupt), termination_as_interrupt():
        serve(current_target(), context.find_root().params.get("app"), flower_port, worker_options)
