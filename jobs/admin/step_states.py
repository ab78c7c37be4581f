"""How a step of a todo's run stands. That its operation has succeeded says little of that."""

from collections.abc import Sequence

from ...models.pipelines.evidence import StepOperation
from ...models.states import LIVE_STATES, State
from ..base.phrases import span
from ..pipelines.evidence import FAILURES, WAS_STOPPED, Purpose, Recorded, Role, Tree, Trial
from ..pipelines.verdict import Verdict


def standing(
    step: StepOperation, found: Sequence[Recorded], verdict: Verdict | None, *, has_run_ended: bool
) -> tuple[str, str | None, Recorded | None]:
    """Its state, its problem, and the evidence for them among that of its attempts."""
    last = found[-1] if found else None
    # The attempt after one that was stopped only finds that the run is over.
    if has_run_ended and last and last.problem == WAS_STOPPED:
        seconds = (last.ended_at - last.started_at).total_seconds()
        return "stopped", f"stopped after {span(seconds)}", last
    own = last if last and last.attempt == step.attempt else None
    if step.state == State.CANCELLED and not step.attempt:
        return "skipped", None, None
    if step.state in LIVE_STATES:
        return "running" if step.state == State.RUNNING else "waiting", step.error, own
    problem = (own and own.problem) or step.error
    if step.state != State.SUCCEEDED:
        return "unknown" if step.state == State.OUTCOME_UNKNOWN else "failed", problem, own
    if own is None:
        return "skipped", None, None
    if not own.succeeded:
        return "failed", problem, own
    if Role.of(own.step) is Role.WORKER and not own.delivered:
        return "failed", "delivered nothing, or only a placeholder", own
    return *_of_trials(own, verdict), own


def further_checks(own: Recorded) -> list[Trial]:
    """The gates and the hidden tests on the work. Other probes are meant to fail."""
    of_work = (it for it in own.probes or () if it.tree is Tree.HEAD)
    return [it for it in of_work if it.purpose in (Purpose.GATE, Purpose.HIDDEN)]


def has_failed(trial: Trial) -> bool:
    return bool(trial.problem) or any(it.outcome in FAILURES for it in trial.results)


def _of_trials(own: Recorded, verdict: Verdict | None) -> tuple[str, str | None]:
    """Failing checks are no fault on the base, nor if the verdict allows for them."""
    if not own.trials:  # only checks pass: it had none, or they have been erased
        return "finished", None
    # A tree that mixes old and new may well fail to load, and the verdict says if that counts.
    ran = (it for it in own.trials if it.tree in (Tree.HEAD, Tree.BASELINE) or not it.crashed)
    if problem := next((trial.problem for trial in ran if trial.problem), None):
        return "failed", problem
    if not (verdict and verdict.passed) and any(map(has_failed, further_checks(own))):
        return "checks_failed", None
    trials = [trial for trial in own.trials if trial.tree in (Tree.HEAD, Tree.BASELINE)]
    failing = {it.id for trial in trials for it in trial.results if it.outcome in FAILURES}
    status = next((trial.exit_status for trial in trials if trial.exit_status), 0)
    if not (failing or status):
        return "passed", None
    if Role.of(own.step) is Role.BASELINE or (verdict and verdict.passed):
        return "finished", None
    if not failing:
        return "failed", f"exited {status}"
    is_as_before = verdict and failing <= set(verdict.already_failing)
    return "finished" if is_as_before else "checks_failed", None
