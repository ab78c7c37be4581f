"""`onceproof demo`."""

import click

from ....config.local.interrupts import termination_as_interrupt


@click.command()
def demo() -> None:
    """Take a short tour, on real workers and private servers.

    Kills a worker in the middle of four payments and counts the charges, then gives todos to
    idle, lying and honest workers. Exits 1 if a promise fails. Leaves nothing behind.
    """
    from ...demo.tour import take_tour

    with termination_as_interrupt():
        if not take_tour():
            raise SystemExit(1)
