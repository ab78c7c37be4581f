"""The root of Onceproof's errors, and the ones that set-up can raise."""


class OnceproofError(Exception):
    """Base of every error that Onceproof raises. The message names the cause and the fix."""

    # Celery's result backend rebuilds an error from its module and class name, so both must
    # stay put when the private layout changes.
    __module__ = "onceproof"


class SetupError(OnceproofError):
    """A setting, an option, a file or the database's schema is wrong. Trying again cannot help."""

    __module__ = "onceproof"


class Unavailable(OnceproofError):
    """Postgres or Redis cannot be reached, or cannot take a write, right now."""

    __module__ = "onceproof"
