"""`ops show`: what happened to an operation, what that means, and the commands that can follow."""

from collections.abc import Iterator
from dataclasses import replace

from ....jobs.admin import attempts, workflows
from ....jobs.admin.history import History
from ....jobs.admin.workflows import Entry, Workflow
from ....jobs.base.phrases import counted, span
from ....jobs.definitions.policy import Effect
from ....jobs.snapshots import Attempt, Event
from ....models.events import PROVISIONAL
from ....models.states import State
from ..target import Target
from . import screen, shapes

_LONGEST_VALUE = 2_000
_LONGEST_DETAIL = 200
_MEANINGS = {
    State.AWAITING_REVIEW: "It runs only after a person approves it.",
    State.RUNNING: "An attempt is under way.",
    State.OUTCOME_UNKNOWN: "It may or may not have been applied, so nothing runs it again.",
    State.FAILED: "It ended without a receipt, and is safe to run again.",
    State.SUCCEEDED: "It was applied. A duplicate gets its receipt.",
    State.DENIED: "A person denied it. Nothing was applied.",
    State.EXPIRED: "It expired before it ran. Nothing was applied.",
    State.CANCELLED: "It was cancelled. Nothing was applied.",
}
_ACTIONS = {
    "reconcile": ("Have its reconcile function ask again", "ops reconcile"),
    "applied": ("If it was applied (--result JSON sets what callers get)", "ops resolve"),
    "run_again": ("If it was not, and should run now", "ops resolve"),
    "not_applied": ("If it was not, and should not run now", "ops resolve"),
    "retry": ("Run it again", "ops retry"),
    "review": ("Approve or deny it", "reviews show"),
    "cancel": ("Stop it", "ops cancel"),
    "forget": ("Erase its arguments, result and errors", "ops forget"),
}
_WORDS = {
    "operation.running": "attempt {attempt} began",
    "operation.replayed": "a duplicate was not run",
    "operation.conflict": "another call with this key was refused",
    "operation.late_result": "attempt {attempt} succeeded after it was given up",
    "operation.reconcile": "reconcile was asked for",
}


def tell(target: Target, history: History, *, every_traceback: bool = False) -> None:
    it = history.operation
    screen.say(screen.styled(it.key, bold=True), " is ", screen.state(it.state))
    screen.say(_meaning(history))
    screen.say()
    has_result = it.state is State.SUCCEEDED
    undoing = history.workflow and history.workflow.undoing
    screen.fields(
        [
            ("Task", it.task),
            ("Step of", history.parent),
            ("Todo", history.todo),
            ("Arguments", None if history.parent else _arguments(history)),
            ("Effect", _effect(history)),
            ("Provider key", it.idempotency_key),
            ("Celery id", it.task_id),
            ("Attempts", it.attempt),
            ("Result", _cut(shapes.spelled(it.result)) if has_result else None),
            (history.error_label, None if it.error == undoing else shapes.plain(it.error)),
            ("Why undone", shapes.plain(undoing)),
            ("Created", screen.when(it.created_at)),
            ("Updated", screen.when(it.updated_at)),
            ("Due", history.due_at and screen.when(history.due_at)),
        ]
    )
    if history.workflow and history.workflow.entries:
        screen.heading("Steps")
        screen.table(_step_rows(history, history.workflow), indent="  ", whole=True)
    _tell_attempts(target, history, every_traceback)
    if history.events:
        screen.heading("History")
        if history.earlier_events:
            screen.say(f"  ({counted(history.earlier_events, 'earlier event')} left out)")
        screen.table(map(_history_row, history.events), indent="  ")
    screen.commands([(purpose, command) for _, purpose, command in _next(target, history)])


def _tell_attempts(target: Target, history: History, every_traceback: bool) -> None:
    def title(key: str, it: Attempt) -> str:
        step = key.removeprefix(history.operation.key).removeprefix("#")
        return f"{step}: {attempts.title(it)}" if step else attempts.title(it)

    if not (found := target.runtime.overview.attempts_with_steps(history)):
        return
    screen.heading("Attempts")
    rows = [
        (screen.moment(it.started_at), title(key, it), it.worker, _ending(it)) for key, it in found
    ]
    screen.table(rows, indent="  ")
    tracebacks = [(title(key, it), it.traceback) for key, it in found if it.traceback]
    for whose, text in tracebacks if every_traceback else tracebacks[-1:]:
        screen.heading(f"Traceback of {whose}")
        screen.block(text)
    if len(tracebacks) > 1 and not every_traceback:
        screen.say(f"  (--tracebacks prints {counted(len(tracebacks) - 1, 'earlier one')} too)")


def _ending(it: Attempt) -> str:
    return ": ".join(filter(None, [attempts.outcome(it), shapes.plain(it.error)]))


def shape(target: Target, history: History) -> shapes.Shape:
    return {
        **shapes.operation(history.operation),
        "effect": history.policy and history.policy.effect,
        "parent": history.parent,
        "todo": history.todo,
        "due_at": shapes.time(history.due_at),
        "cancel_requested": history.cancel_requested,
        "erased": history.is_erased,
        "attempts": [
            {"key": key, **shapes.attempt(it)}
            for key, it in target.runtime.overview.attempts_with_steps(history)
        ],
        "steps": map(shapes.operation, target.runtime.overview.in_full(history.steps)),
        "workflow": history.workflow and _workflow(target, history, history.workflow),
        "reviews": [shapes.review(review) for review in history.reviews],
        "events": [
            {**shapes.event(event), "cursor": event.cursor if event.cursor < PROVISIONAL else None}
            for event in history.events
        ],
        "next": [{"action": action, "command": line} for action, _, line in _next(target, history)],
    }


def _workflow(target: Target, history: History, workflow: Workflow) -> shapes.Shape:
    def entry(it: Entry) -> shapes.Shape:
        data = target.runtime.overview.data_in_full(history.operation.key, it)
        return shapes.entry(replace(it, data=data))

    return {
        "waits_for": workflow.waits_for,
        "waits_until": shapes.time(workflow.waits_until),
        "undoing": shapes.plain(workflow.undoing),
        "entries": map(entry, workflow.entries),
    }


def _step_rows(history: History, workflow: Workflow) -> Iterator[tuple[object, ...]]:
    provider_keys: dict[str | None, str] = {it.key: it.idempotency_key for it in history.steps}
    for it in workflow.entries:
        said = [_cut(shapes.plain(it.detail(screen.moment)), _LONGEST_DETAIL)]
        if it.data is not None:
            said.append(f"Data: {_cut(shapes.spelled(it.data), _LONGEST_DETAIL)}")
        if it.key:
            said.append(f"({'undo ' * bool(it.undo_key)}{provider_keys[it.undo_key or it.key]})")
        yield it.kind, it.key or it.name, screen.state(it.status), " ".join(filter(None, said))


def details(event: Event) -> str:
    """An event's data, in a line. The error comes last, where it may be cut."""
    data = {name: value for name, value in shapes.plain(event.data).items() if value is not None}
    error = data.pop("error", None)
    said = ", ".join(f"{name} {value}" for name, value in data.items())
    return ": ".join(str(part) for part in (said, error) if part)


def _meaning(history: History) -> str:
    if special := history.meaning:
        return special + " Settle that, and it goes on by itself." * bool(history.case.unsettled)
    it, meaning = history.operation, _MEANINGS[history.operation.state]
    if history.case.unsettled:
        return f"{meaning} Settle its unknown step, and it goes on by itself."
    if it.state is State.OUTCOME_UNKNOWN:
        asking = " Its reconcile function is still asking." if history.due_at else ""
        return meaning + (asking or " Ask the provider, then settle it.")
    if it.state is State.FAILED and history.is_erased:
        return "It ended without a receipt, and cannot run again: its arguments were erased."
    if it.state is State.FAILED and it.maybe_applied:
        return f"{meaning} An attempt may have reached the outside."
    if history.cancel_requested and it.state is State.RUNNING:
        return f"{meaning} It has been asked to stop."
    return meaning


def _arguments(history: History) -> str:
    if history.is_erased:
        return "(erased)"
    it = history.operation
    named = [f"{name}={shapes.spelled(value)}" for name, value in shapes.plain(it.kwargs).items()]
    return _cut(", ".join([*map(shapes.spelled, it.args), *named]) or "(none)")


def _effect(history: History) -> str | None:
    policy = history.policy
    if policy and policy.effect is Effect.IDEMPOTENT and policy.key_window is not None:
        return f"{policy.effect}; the provider remembers its key for {span(policy.key_window)}"
    return policy.effect if policy else None


def _history_row(event: Event) -> tuple[str, object, str]:
    word = event.type.removeprefix("operation.").replace(".", " ")
    if event.type in _WORDS:
        word = _WORDS[event.type].format(attempt=event.data.get("attempt"))
    word = workflows.headline(event) or word
    told = {"task", "attempt", "kind", "state", "undoing"}
    rest = replace(event, data={k: v for k, v in event.data.items() if k not in told})
    return screen.moment(event.at), screen.state(word), details(rest)


def _next(target: Target, history: History) -> list[tuple[str, str, str]]:
    key = history.operation.key
    choices = [
        ("show", "Settle this step", target.command("ops", "show", step.key))
        for step in history.case.unsettled
    ]
    if history.workflow and "signal" in history.actions:
        purpose = "Send the signal (--data JSON is what its wait returns)"
        names = history.workflow.awaited_signals
        choices += [("signal", purpose, target.command("ops", "signal", key, it)) for it in names]
    special = {name: f"{it.label}. {it.meaning}" for name, it in history.case.choices.items()}
    for action, (purpose, words) in _ACTIONS.items():
        if action in history.distinct_actions:
            outcome = [action] if words == "ops resolve" else []
            command = target.command(*words.split(), key, *outcome)
            choices.append((action, special.get(action, purpose), command))
    if history.todo:
        choices.append(("show", "See its todo", target.command("todos", "show", history.todo)))
    if history.parent:
        choices.append(("show", "See the whole", target.command("ops", "show", history.parent)))
    return choices


def _cut(text: str, longest: int = _LONGEST_VALUE) -> str:
    return text if len(text) <= longest else f"{text[:longest]}... (--json has all)"
