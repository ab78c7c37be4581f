"""The validator's work: reads a run from Postgres, has it judged, and records the verdict."""

from dataclasses import replace
from functools import partial
from typing import Any

from ....models.pipelines import evidence
from ....models.pipelines.runs import RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ...base.persistence import persistently
from ...base.redaction import Redactor
from ...base.text import describe, storable
from ..evidence import Role
from ..judge.judge import RunFacts, judge, objections
from ..pipeline import Pipeline, Rule
from ..python_runner import Malformed, checked
from ..storage import run_of, todo_of
from ..values import Check, Run
from . import run_facts
from .conclusion import Conclusion
from .dispatch import StepCall
from .plan_review import Plans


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
        facts = run_facts.gather(self._database, whole)
        if (reason := _why_approved_work_never_began(run, facts)) and self._plans.reopen(
            todo, run, reason
        ):
            return {"todo": todo.key, "reopened": reason}

        work = facts.evidence(Role.WORKER)
        run = run._replace(head_commit=work[0].commit if work else None)
        redactor = pipeline.runner.redactor()
        if pipeline.rules and not objections(facts, *Role):
            shown = run_of(todo, run, facts.history)
            rules = [_apply(rule, shown, redactor) for rule in pipeline.rules]
            facts = replace(facts, rules=rules)
        proof = pipeline.proof_for(todo_of(todo))
        verdict = judge(
            facts,
            replace(
                proof,
                needs_approval=run.review_version is not None,
                # The tests' ids were redacted, so the names that must match them are too.
                must_pass=list(map(redactor, proof.must_pass)),
                may_break=list(map(redactor, proof.may_break)),
            ),
        )
        may_retry = not any(step.is_unknown for step in facts.steps)
        self._conclusion.record(pipeline, todo, run, verdict, may_retry=may_retry)
        return {"todo": todo.key, "passed": verdict.passed, "reasons": verdict.reasons[:3]}


def _awaits_verdict(run: RunRecord, todo: TodoRecord, call: StepCall) -> bool:
    return (
        run.ended_at is None
        and run.stage in (Stage.WORK, Stage.VALIDATE)
        and (todo.pipeline, run.round) == (call.pipeline, call.round)
    )


def _why_approved_work_never_began(run: RunRecord, facts: RunFacts) -> str | None:
    # A run in its first round has inherited its approval from one that used it.
    if run.approved_by is None or run.round == 1:
        return None
    if run.stage == Stage.VALIDATE:
        return " ".join(objections(facts, Role.PREPARE))
    workers = [step.evidence for step in facts.steps if Role.of(step.name) is Role.WORKER]
    if all(work and work.never_began for work in workers):
        return " ".join(objections(facts, Role.WORKER))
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
