"""Small phrases for verdicts, which people read."""

from collections.abc import Collection
from itertools import islice

NAMES_SHOWN = 10


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Collection[str], most: int = NAMES_SHOWN) -> str:
    shown = ", ".join(islice(names, most))
    hidden = len(names) - most
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def short(commit: str | None) -> str:
    return (commit or "no commit")[:10]


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def last_lines(output: str, limit: int = 400) -> str:
    """The end of a command's output, which is where it says why it gave up."""
    ending = "\n".join(line.rstrip() for line in output.split("\n") if line.strip()).strip()
    ending = ending if len(ending) <= limit else f"…{ending[-limit:]}"
    # Indented, so that no line of it passes for an item of the verdict that quotes it.
    return f"\n{ending}".replace("\n", "\n    ") if "\n" in ending else ending


def last_words(output: str, limit: int = 400) -> str:
    """The end of a text, on one line."""
    ending = " ".join(output[-4 * limit :].split())
    return ending if len(ending) <= limit else f"…{ending[-limit:]}"
