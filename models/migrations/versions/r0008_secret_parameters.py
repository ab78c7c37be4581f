"""Which positional parameters of each task are secret, for processes that lack its code."""

from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.get_bind().exec_driver_sql("""
        CREATE TABLE secret_parameters (
            task text NOT NULL,
            layout text NOT NULL,
            PRIMARY KEY (task, layout)
        )
    """)
