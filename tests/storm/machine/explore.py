"""Runs the state machine."""

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from storm.machine.rules import Machine

STEPS = 30


def explore(new_world, *, histories, start, machine=Machine, tasks=None, shrinks=True):
    """Raises the first broken promise, with the history that led to it."""
    chosen = settings(
        max_examples=histories,
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, *([Phase.shrink] if shrinks else [])],
    )
    run_state_machine_as_test(seed(start)(lambda: machine(new_world, tasks)), settings=chosen)
