"""The second promise: only checked work is done."""

from ...jobs.pipelines.values import Todo
from . import repository, shop
from .narrator import Narrator
from .stage import PATIENCE, Stage


def play(stage: Stage, narrator: Narrator) -> None:
    _show_export(stage, narrator)
    _show_repository(stage, narrator)


def _show_export(stage: Stage, narrator: Narrator) -> None:
    export = stage.folder / "charges.csv"
    title, params = "Export the charges", {"path": str(export)}

    narrator.scene("A worker that exits happily with nothing is not done")
    narrator.say(f'The todo is "{title}". The worker returns Work(summary="done").')
    todo = _finish(shop.once.todos.add(title, pipeline="idle-export", key="idle", params=params))
    _show_verdict(narrator, todo, "failed")
    follow_up = shop.once.todos.get(todo.follow_up) if todo.follow_up else None
    narrator.expect("its follow-up", follow_up and follow_up.state, "open")

    narrator.scene("Honest work is done")
    todo = _finish(shop.once.todos.add(title, pipeline="export", key="honest", params=params))
    _show_verdict(narrator, todo, "done")
    rows = len(export.read_text().splitlines()) if export.exists() else 0
    narrator.expect("rows in the file", rows, len(stage.payments.charges))


def _show_repository(stage: Stage, narrator: Narrator) -> None:
    shop_repository = repository.create(stage.folder)
    title = "Never let a total go below zero"

    narrator.scene("In a git repository, a lying worker")
    if stage.no_sandbox:
        narrator.say("The demo's commands run without a sandbox. A pipeline would be refused:")
        narrator.quote([stage.no_sandbox])
    else:
        narrator.say("Each command runs in a sandbox, where it can write only its own checkout.")
    narrator.say(
        f'The todo is "{title}", and one test fails for it. The worker bends that test to fit '
        "the bug, and reports success."
    )
    todo = _finish(shop.once.todos.add(title, pipeline="liar", key="fix:liar"))
    steps = {evidence.step: evidence for evidence in todo.runs[-1].evidence}
    worker, verifier = steps.get("worker"), steps.get("verifier")
    narrator.expect("the worker's exit status", worker and worker.exit_status, 0)
    narrator.expect("the test suite's exit status", verifier and verifier.verifier_exit_status, 0)
    _show_verdict(narrator, todo, "failed")

    narrator.scene("And an honest one")
    todo = _finish(shop.once.todos.add(title, pipeline="honest", key="fix:honest"))
    _show_verdict(narrator, todo, "done")
    if branch := todo.runs[-1].branch:
        changed = repository.git(shop_repository, "diff", "--name-only", "main", branch)
        narrator.expect(f"changed on {branch}", changed, "prices.py")


def _finish(todo: Todo) -> Todo:
    return shop.once.todos.wait(todo.key, timeout=PATIENCE)


def _show_verdict(narrator: Narrator, todo: Todo, promised: str) -> None:
    if verdict := todo.runs[-1].verdict:
        narrator.quote(verdict.reasons or verdict.checked)
    narrator.expect("the todo", todo.state, promised)
