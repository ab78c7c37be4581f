"""The Markdown file through which a todo's text reaches a command."""

import json
import re
from collections.abc import Sequence

from ....config.pipeline_file import ProofKind
from ..evidence import GAVE_UP, Role
from ..judge.proofs import Proof
from ..values import Assignment

_NO_REGRESSION = "Every test that passes now must still pass, also as it is written now."
_DEMANDS = {
    ProofKind.CHECKS: "Every check that the verifier reports must pass.",
    ProofKind.NO_REGRESSION: _NO_REGRESSION,
    ProofKind.FAIL_TO_PASS: (
        f"{_NO_REGRESSION} At least one test must fail without your change to the source and pass "
        "with it: add one if there is none."
    ),
}
_GIVING_UP = (
    f"If you cannot do this honestly, give up: print the reason and exit with status {GAVE_UP}."
)
_HIDDEN = (
    "There are also hidden tests of what is asked above. You cannot see them, and all must pass."
)


def render(assignment: Assignment, proof: Proof, role: Role) -> str:
    todo, planning = assignment.todo, role is Role.PLANNER
    sections = {
        "Parameters": _fenced(json.dumps(todo.params, indent=2, ensure_ascii=False), "json")
        if todo.params
        else "",
        "Your earlier plan" if planning else "Approved plan": assignment.plan,
        "Feedback": assignment.feedback,
        "Tests that must pass": _bullets(proof.must_pass),
        "Tests that may break": _bullets(proof.may_break),
        "Files that must not change": _bullets(proof.protect),
        "Gates that must exit 0 on the work": _bullets(proof.gates),
        "What to do": _instructions(proof, role),
    }
    parts = [f"# {todo.title}", todo.body]
    parts += [f"## {heading}\n\n{text.strip()}" for heading, text in sections.items() if text]
    return "\n\n".join(filter(None, parts)) + "\n"


def _instructions(proof: Proof, role: Role) -> str:
    if role is Role.PLANNER:
        return (
            "Print a plan on standard output, and change no file. A person approves the plan "
            f"before the work begins.\n\n{_GIVING_UP}"
        )
    if role is Role.WORKER:
        demands = _DEMANDS[proof.kind]
        if proof.hidden_tests:
            # Those are the witnesses, so the worker owes none.
            demands = f"{demands if proof.kind is ProofKind.CHECKS else _NO_REGRESSION} {_HIDDEN}"
        return (
            "Work in the current folder and stay on its branch. Committing is optional. "
            "It holds the work of any earlier run, and all of it is judged against the base. "
            f"{demands}\n\n{_GIVING_UP} You are then not run again."
        )
    return ""


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
