"""Run by Alembic, on the connection that `upgrade` has opened."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    version_table="onceproof_version",
    version_table_schema=context.config.attributes["schema"],
)
context.run_migrations()
