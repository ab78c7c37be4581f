"""Prints the tour, and remembers each promise that was not kept."""

import click


class Narrator:
    def __init__(self) -> None:
        self.kept = 0
        self.broken: list[str] = []
        self._scene = 0

    def scene(self, title: str) -> None:
        self._scene += 1
        click.secho(f"\n{self._scene}. {title}", bold=True)

    def say(self, text: str) -> None:
        click.echo(click.wrap_text(text, 96, initial_indent="   ", subsequent_indent="   "))

    def quote(self, lines: list[str]) -> None:
        for line in lines:
            text = click.wrap_text(line, 96, initial_indent="   | ", subsequent_indent="   |   ")
            click.secho(text, dim=True)

    def expect(self, what: str, seen: object, promised: object) -> None:
        """Print what was `seen`, never what was `promised`, unless the two differ."""
        if seen == promised:
            self.kept += 1
            click.echo(f"   {click.style('ok', fg='green')}  {what}: {seen}")
        else:
            self.broken.append(what)
            click.secho(f"   FAILED  {what}: {seen}, and not {promised}", fg="red", bold=True)
