"""The tour, from the first server to the last verdict."""

import shutil
import time

import click
from celery.exceptions import TimeoutError as CeleryTimeoutError

from ...config.errors import OnceproofError, SetupError
from .narrator import Narrator
from .stage import Stage, set_stage


def take_tour() -> bool:
    """Whether every promise held."""
    if not shutil.which("git"):
        raise SetupError("The demo needs the git program. Install it, and run this again.")
    started = time.monotonic()
    narrator = Narrator()
    click.echo("Starting a private Postgres, Redis and payment service. All are erased afterwards.")
    with set_stage() as stage:
        _play(stage, narrator)
    seconds = time.monotonic() - started
    if narrator.broken:
        click.secho(f"\nFAILED: {'; '.join(narrator.broken)}", fg="red", bold=True)
    else:
        click.secho(f"\nAll {narrator.kept} checks held, in {seconds:.0f} s.", bold=True)
        click.echo("Next, the same servers around your own app: onceproof -A myapp up")
    return not narrator.broken


def _play(stage: Stage, narrator: Narrator) -> None:
    # The app reads its settings from the environment that the stage has just set.
    from . import once_scenes, proof_scenes, shop

    try:
        shop.once.migrate()
        once_scenes.play(stage, narrator)
        proof_scenes.play(stage, narrator)
    except (OnceproofError, TimeoutError, CeleryTimeoutError) as error:
        narrator.broken.append(f"the tour stopped: {error}")
        if stage.worker:
            narrator.say("The worker's log ends:")
            narrator.quote(stage.worker.last_words().splitlines())
