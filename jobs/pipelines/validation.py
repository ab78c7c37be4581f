"""The validator's work: reads a run from Postgres, has it judged, and records the verdict."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...models import evidence
from ...models.database import Database
from ...models.runs import RunRecord, Stage
from ...models.todos import TodoRecord
from ..operations.persistence import persistently
from ..redaction import Redactor
from ..text import describe, storable
from . import dossiers
from .conclusion import Conclusion
from .dispatch import StepCall
from .evidence import Role
from .judge import Dossier, judge, objections
from .pipeline import Pipeline, Rule
from .plans import Plans
from .python_runner import Malformed, checked
from .storage import run_of, todo_of
from .todo import Run
from .work import Check


class Validation:
    def __init__(self, database: Database, plans: Plans, conclusion: Conclusion) -> None:
        self._database, self._plans, self._conclusion = database, plans, conclusion

    def run(self, pipeline: Pipeline, call: StepCall) -> dict[str, Any]:
        """An outage of Postgres says nothing about the work, so it must not become its verdict."""
        return persistently(partial(self._validate, pipeline, call), call.key)

    def _validate(self, pipeline: Pipeline, call: StepCall) -> dict[str, Any]:
        """Safe to repeat: a run takes one verdict."""
        whole = evidence.whole_run(self._database, call.run_id)
        if whole is None or not _awaits_verdict(whole.run, whole.todo, call):
            return {"skipped": "its run has ended"}
        run, todo = whole.run, whole.todo
        dossier = dossiers.gather(self._database, whole)
        if (reason := _why_approved_work_never_began(run, dossier)) and self._plans.reopen(
            todo, run, reason
        ):
            return {"todo": todo.key, "reopened": reason}

        work = dossier.evidence(Role.WORKER)
        run = run._replace(head_commit=work[0].commit if work else None)
        redactor = pipeline.runner.redactor()
        if pipeline.rules and not objections(dossier, *Role):
            shown = run_of(todo, run, dossier.history)
            rules = [_apply(rule, shown, redactor) for rule in pipeline.rules]
            dossier = replace(dossier, rules=rules)
        proof = pipeline.proof_for(todo_of(todo))
        verdict = judge(
            dossier,
            replace(
                proof,
                needs_approval=run.review_version is not None,
                # The tests' ids were redacted, so the names that must match them are too.
                must_pass=list(map(redactor, proof.must_pass)),
                may_break=list(map(redactor, proof.may_break)),
            ),
        )
        may_retry = not any(step.is_unknown for step in dossier.steps)
        self._conclusion.record(pipeline, todo, run, verdict, may_retry=may_retry)
        return {"todo": todo.key, "passed": verdict.passed, "reasons": verdict.reasons[:3]}


def _awaits_verdict(run: RunRecord, todo: TodoRecord, call: StepCall) -> bool:
    return (
        run.ended_at is None
        and run.stage in (Stage.WORK, Stage.VALIDATE)
        and (todo.pipeline, run.round) == (call.pipeline, call.round)
    )


def _why_approved_work_never_began(run: RunRecord, dossier: Dossier) -> str | None:
    # A run in its first round has inherited its approval from one that used it.
    if run.approved_by is None or run.round == 1:
        return None
    if run.stage == Stage.VALIDATE:
        return " ".join(objections(dossier, Role.PREPARE))
    workers = [step.evidence for step in dossier.steps if Role.of(step.name) is Role.WORKER]
    if all(work and work.never_began for work in workers):
        return " ".join(objections(dossier, Role.WORKER))
    return None


def _apply(rule: Rule, run: Run, redactor: Redactor) -> Check:
    name = getattr(rule, "__name__", "a rule")
    try:
        check = checked(rule(run))
    except Malformed as error:
        check = Check(name, False, str(error))
    except Exception as error:
        check = Check(name, False, f"raised {describe(error)}")
    return Check(storable(redactor(check.name)), check.passed, storable(redactor(check.detail)))
