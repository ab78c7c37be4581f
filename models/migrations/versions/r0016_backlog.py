"""Lets todos wait for one another, carry their own terms, and land."""

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    pass
