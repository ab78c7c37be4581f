"""Asking before a change."""

import sys

import click

from .output import screen
from .output.failures import Refusal


def is_given(question: str, *, yes: bool, dry_run: bool) -> bool:
    """False for a dry run. Any answer but yes, or none, is a refusal."""
    if dry_run:
        screen.hint("This is a dry run. Nothing was changed.")
        return False
    if yes:
        return True
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = "" if sys.stdin is None or sys.stdin.closed else sys.stdin.readline()
    if not answer or not sys.stdin.isatty():
        click.echo(err=True)
    if answer.strip().lower() not in ("y", "yes"):
        raise Refusal("Nothing was changed." + ("" if answer else " Pass --yes to go on unasked."))
    return True
