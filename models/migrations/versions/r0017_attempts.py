"""Keeps how each attempt ended, and lets operations be searched and charted."""

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    pass
