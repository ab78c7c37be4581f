"""Turns whatever goes wrong in a command into one message and an exit status."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ....jobs.base.escaping import paragraphs
from ....jobs.base.redaction import redact
from ....jobs.base.text import describe
from ....jobs.errors import InvalidKey, OnceproofError

_DEBUG = "ONCEPROOF_TRACEBACK"


class Refusal(click.ClickException):
    exit_code = 1


class BadUsage(click.ClickException):
    """Unlike click's own, it prints the cause alone."""

    exit_code = 2


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except click.UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            raise
        raise BadUsage(_fit(" ".join(error.format_message().split()))) from None
    except click.ClickException as error:
        kind = BadUsage if error.exit_code == BadUsage.exit_code else Refusal
        raise kind(_fit(error.format_message())) from None
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        if isinstance(error, InvalidKey):
            raise BadUsage(_fit(str(error))) from None
        if isinstance(error, OnceproofError):
            raise Refusal(_fit(str(error))) from None
        cause = describe(error).splitlines()[0]
        raise Refusal(_fit(f"{cause} (set {_DEBUG}=1 to see where)")) from None


def _fit(message: str) -> str:
    named = click.get_current_context().find_root().params.get("app")
    return paragraphs(redact(message.replace("<your app>", str(named)) if named else message))
