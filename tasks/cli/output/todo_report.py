"""A todo, as `todos show` prints it and as `--wait` ends."""

from textwrap import shorten

from ....jobs.admin.step_states import further_checks, has_failed
from ....jobs.admin.todos import StepView
from ....jobs.base.phrases import counted, listed
from ....jobs.pipelines.evidence import Purpose, Recorded
from ....jobs.pipelines.values import Run, Todo, TodoState
from ..target import Target
from . import screen, shapes

_WIDEST_NOTE = 80


def tell_list(todos: list[Todo]) -> None:
    has_notes = any(map(_note, todos))
    rows = (
        (
            *(it.key, it.pipeline, screen.state(it.state), len(it.runs), screen.ago(it.updated_at)),
            *([_note(it)] if has_notes else []),
            shapes.prose(it.title),
        )
        for it in todos
    )
    note = ["note"] if has_notes else []
    screen.table(rows, ("key", "pipeline", "state", "runs", "updated", *note, "title"))


def _note(it: Todo) -> str:
    if it.waits_for:
        return shorten(f"waits for {it.waits_for}", _WIDEST_NOTE, placeholder=" ...")
    return f"landed on {it.landed_on}" if it.landed_on else ""


def tell(target: Target, todo: Todo, *, diff: bool) -> None:
    screen.say(screen.styled(todo.key, bold=True), " is ", screen.state(todo.state))
    screen.fields(
        [
            ("Title", shapes.prose(todo.title)),
            ("Pipeline", todo.pipeline),
            ("Params", shapes.spelled(todo.params) if todo.params else None),
            ("Must pass", ", ".join(todo.must_pass) or None),
            ("May break", ", ".join(todo.may_break) or None),
            ("Hidden tests", ", ".join(todo.hidden_tests) or None),
            ("After", ", ".join(todo.after) or None),
            ("Base", todo.base),
            ("Proof", todo.proof),
            ("Rejudged by", todo.rejudged_by),
            ("Waits for", todo.waits_for),
            ("Landed on", todo.landed_on and f"{todo.landed_on}, as {todo.runs[-1].commit}"),
            ("Follows", todo.follows),
            ("Follow-up", todo.follow_up),
            ("Created", screen.when(todo.created_at)),
            ("Updated", screen.when(todo.updated_at)),
        ]
    )
    if todo.body:
        screen.heading("Body")
        screen.block(shapes.prose(todo.body), "  | ")
    for run in todo.runs:
        _tell_run(run, target.runtime.pipelines.inspection.steps(run.id), diff=diff)
    if holdup := target.runtime.pipelines.inspection.holdup(todo.key):
        screen.heading("Why it waits")
        screen.block(f"{holdup.cause}\n{holdup.fix}")
    _tell_comments(todo)
    screen.commands(_next(target, todo))


def tell_ending(target: Target, todo: Todo) -> None:
    screen.say()
    screen.say(screen.styled(todo.key, bold=True), " is ", screen.state(todo.state))
    for run in todo.runs[-1:]:
        _tell_verdict(run)
    _tell_comments(todo)
    screen.commands(_next(target, todo))


def step_row(step: StepView) -> tuple[str, str, str, str]:
    took = ""
    if step.started_at and step.ended_at:
        took = f"{(step.ended_at - step.started_at).total_seconds():.1f} s"
    said = step.problem or (_findings(step.evidence) if step.evidence else "")
    if step.state == "checks_failed" and step.evidence:
        said = ", but ".join(filter(None, (said, _further_failures(step.evidence))))
    again = f" (attempt {step.attempt})" if step.attempt > 1 else ""
    return step.name, screen.state(step.state), took, " ".join(said.split()) + again


def _further_failures(evidence: Recorded) -> str:
    names = dict.fromkeys(
        f"the gate {it.subjects[0]}" if it.purpose is Purpose.GATE else "the hidden tests"
        for it in further_checks(evidence)
        if has_failed(it)
    )
    return f"{listed(list(names))} failed" if names else ""


def _findings(evidence: Recorded) -> str:
    if checks := evidence.checks:
        return f"{sum(check.passed for check in checks):,} of {counted(len(checks), 'check')} pass"
    if evidence.changes:
        return f"changed {listed([change.path for change in evidence.changes])}"
    return evidence.summary


def _tell_run(run: Run, steps: list[StepView], *, diff: bool) -> None:
    screen.heading(f"Run {run.number} ({run.id})")
    screen.table(map(step_row, steps), indent="  ")
    if run.plan:
        screen.say()
        screen.block("Plan:")
        screen.block(run.plan, "  | ")
    _tell_verdict(run)
    for step in steps if diff else ():
        if step.evidence and step.evidence.diff:
            screen.heading(f"Diff of run {run.number}")
            screen.block(step.evidence.diff)


def _tell_verdict(run: Run) -> None:
    if run.verdict:
        screen.say()
        screen.block(str(run.verdict))
    if run.branch:
        screen.say()
        screen.fields([("Branch", run.branch), ("Base", run.base_commit), ("Commit", run.commit)])


def _tell_comments(todo: Todo) -> None:
    """Those that say more than the verdicts do."""
    verdicts = tuple(str(run.verdict) for run in todo.runs if run.verdict)
    others = [comment for comment in todo.comments if not comment.text.endswith(verdicts)]
    if others:
        screen.heading("Comments")
    for comment in others:
        screen.block(f"{screen.moment(comment.at)}  {comment.text}")


def _next(target: Target, todo: Todo) -> list[tuple[str, str]]:
    key, command, choices = todo.key, target.command, []
    if todo.state is TodoState.OPEN and not todo.runs:
        choices.append(("Start it", command("todos", "start", key, options="--wait")))
    elif todo.state is TodoState.AWAITING_REVIEW:
        choices.append(("Read the plan, and decide", command("reviews", "show", key)))
    elif not todo.state.is_final:
        choices.append(("Follow it", command("todos", "logs", key, options="--follow")))
    elif todo.state is TodoState.FAILED:
        choices.append(("Read what its steps printed", command("todos", "logs", key)))
    if todo.follow_up:
        again = command("todos", "start", todo.follow_up, options="--wait")
        choices.append(("Try again, with the reasons as feedback", again))
        if any(run.commit not in (None, run.base_commit) for run in todo.runs):
            rejudge = command("todos", "rejudge", key, options="--help")
            choices.append(("Judge the same commit under other terms", rejudge))
    if not todo.state.is_final:
        choices.append(("End it", command("todos", "cancel", key)))
    return choices
