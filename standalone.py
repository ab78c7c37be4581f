"""For `celery -A onceproof.standalone worker`, beside an onceproof.toml. Not for importing."""

from onceproof.tasks.standalone import app

__all__ = ["app"]
