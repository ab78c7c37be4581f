"""Following a todo as it runs: its steps, or what they print."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import click

from ....jobs.admin.todos import Inspection
from ....jobs.base.escaping import paragraphs
from ....jobs.pipelines.values import Todo, TodoState
from ....models.pipelines import evidence
from ....models.pipelines.run_output import Piece
from ..commands import reviews
from ..target import Target
from . import following, screen, todo_report


def follow(target: Target, key: str, timeout: float | None, *, quietly: bool) -> TodoState:
    """The state at which the watching ended. Ctrl-C ends only the watching."""
    inspection = target.runtime.pipelines.inspection
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    narrator, todo = _Narrator(target), inspection.summary(key)
    with suppress(KeyboardInterrupt):
        while True:
            todo = following.through_outages(partial(inspection.summary, key))
            if not quietly:
                following.through_outages(partial(narrator.catch_up, todo))
            if todo.state.is_final or time.monotonic() >= deadline:
                break
            time.sleep(following.PAUSE)
    if not todo.state.is_final:
        show = target.command("todos", "show", key)
        screen.hint(f"Stopped waiting. {key} is {todo.state}, and goes on: {show}")
    elif not quietly:
        todo_report.tell_ending(target, todo)
    return todo.state


class _Narrator:
    """Prints each change of a step, and each plan that waits, once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._told: set[object] = set()
        self._ended_runs: set[str] = set()
        self._progress: object = None

    def catch_up(self, todo: Todo) -> None:
        runtime = self._target.runtime
        for run in todo.runs:
            # Steps are read with their evidence, which can be large; so only after a change.
            progress = run.id, run.ended_at, evidence.operations_of(runtime.database, run.id)
            if run.id in self._ended_runs or progress == self._progress:
                continue
            if run.number > 1 and self._is_news(run.id):
                screen.heading(f"Run {run.number}, with the reasons as feedback")
            for step in runtime.pipelines.inspection.steps(run.id):
                has_begun = step.state not in ("waiting", "skipped")
                if has_begun and self._is_news((step.key, step.attempt, step.state)):
                    name, state, took, said = todo_report.step_row(step)
                    gap = " " * (8 - len(step.state))
                    row = (f"{name:<9}", screen.Styled(state + gap), f"{took:>7}", said)
                    screen.table([row], indent="  ")
            self._progress = progress
            if run.ended_at:
                self._ended_runs.add(run.id)
        if todo.waits_for and self._is_news(("waits for", todo.waits_for)):
            screen.hint(f"It waits for {todo.waits_for}.")
        # Every run is unbegun for a moment, so only a worker's refusal is news.
        holdup = runtime.pipelines.inspection.holdup(todo.key)
        if holdup and holdup.was_turned_away and self._is_news(holdup):
            screen.hint(str(holdup))
        if todo.state is TodoState.AWAITING_REVIEW:
            review = runtime.overview.review_history(todo.key)[-1]
            if review.state == "open" and self._is_news((review.version, review.opened_at)):
                screen.say()
                reviews.tell(self._target, review)
                screen.heading("Waiting for a decision, from another terminal or from Flower.")

    def _is_news(self, fact: object) -> bool:
        is_news = fact not in self._told
        self._told.add(fact)
        return is_news


def print_logs(target: Target, key: str, step: str | None, *, follow: bool, as_json: bool) -> None:
    pieces = (
        piece
        for piece in _pieces(target.runtime.pipelines.inspection, key, follow=follow)
        if step in (None, piece.step, piece.step.partition(":")[0])
    )
    with suppress(KeyboardInterrupt):
        if not as_json:
            _print_text(pieces)
        elif follow:
            for piece in pieces:
                screen.as_json(_shape(piece), one_line=True)
        else:
            screen.as_json([_shape(piece) for piece in pieces])


def _pieces(inspection: Inspection, key: str, *, follow: bool) -> Iterator[Piece]:
    cursor = 0
    while True:
        # The state first: whatever was printed before the end is then sure to be read.
        is_last = not follow or following.through_outages(
            lambda: inspection.summary(key).state.is_final
        )
        while page := following.through_outages(partial(inspection.output, key, cursor)):
            yield from page
            cursor = page[-1].cursor
        if is_last:
            return
        time.sleep(following.PAUSE)


def _print_text(pieces: Iterator[Piece]) -> None:
    source, ends_line = None, True
    for piece in pieces:
        if source != (piece.run_id, piece.step):
            source = piece.run_id, piece.step
            if not ends_line:
                click.echo()
            screen.say(screen.styled(f"== {piece.step}, run {piece.run_id}", bold=True))
        text = printable(piece.text)
        click.echo(text, nl=False)
        ends_line = text.endswith("\n")
    if source is None:
        screen.hint("Its steps have printed nothing, or that has been pruned.")
    elif not ends_line:
        click.echo()


def printable(text: str) -> str:
    """A test runner's colours and progress bars are noise once they are spelled out."""
    return paragraphs(click.unstyle(text).replace("\r\n", "\n").replace("\r", "\n"))


def _shape(piece: Piece) -> dict[str, object]:
    return {"cursor": piece.cursor, "run": piece.run_id, "step": piece.step, "text": piece.text}
