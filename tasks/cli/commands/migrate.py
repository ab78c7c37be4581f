"""`onceproof migrate`."""

import click

from ....jobs.base.escaping import line
from ..target import current_target


@click.command()
def migrate() -> None:
    """Create or upgrade the tables.

    It is safe to repeat, and to run from many places at once.

    \b
    onceproof -A shop migrate
    """
    target = current_target()
    target.runtime.migrate()
    database = target.runtime.database
    click.echo(line(f"The schema {database.schema} at {database.server.address} is up to date."))
