"""Creating and upgrading Onceproof's tables."""

from ...models.migrations.upgrade import upgrade
from ...models.postgres.database import Database


def migrate(database: Database) -> None:
    """One transaction, so a migration that fails changes nothing."""
    with database.explained(), database.engine.begin() as connection:
        upgrade(connection, database.schema)
    database.verify()
