"""The validator's work: reads a run from Postgres, has it judged, and records the verdict."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from ....models.pipelines import evidence
from ....models.pipelines.evidence import WholeRun
from ....models.pipelines.runs import RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ...base.persistence import persistently
from ...base.redaction import Redactor
from ...base.text import describe, storable
from ..evidence import GAVE_UP, Landed, Role
from ..judge.judge import RunFacts, judge, objections
from ..judge.wording import short
from ..pipeline import Pipeline, Rule
from ..python_runner import Malformed, checked
from ..storage import run_of, todo_of
from ..values import Check, Run
from . import run_facts
from .conclusion import Conclusion
from .dispatch import StepCall
from .landing import Landing
from .plan_review import Plans

# A step reads its pipeline a moment before its evidence says that it started.
_SLACK_SECONDS = 2


class Validation:
    def __init__(
        self, database: Database, plans: Plans, conclusion: Conclusion, landing: Landing
    ) -> None:
        self._database, self._plans = database, plans
        self._conclusion, self._landing = conclusion, landing

    def run(self, pipeline: Pipeline, call: StepCall) -> dict[str, Any]:
        """An outage of Postgres says nothing about the work, so it must not become its verdict."""
        return persistently(partial(self._validate, pipeline, call), call.key)

    def _validate(self, pipeline: Pipeline, call: StepCall) -> dict[str, Any]:
        """Safe to repeat: a run takes one verdict."""
        whole = evidence.whole_run(self._database, call.run_id)
        if whole is None or not _awaits_verdict(whole.run, whole.todo, call):
            return {"skipped": "its run has ended"}
        run, todo = whole.run, whole.todo
        if run.stage == Stage.LAND:
            return self._landing.settle(pipeline, whole)
        facts = run_facts.gather(self._database, whole)
        if (reason := _why_approved_work_never_began(run, facts)) and self._plans.reopen(
            todo, run, reason
        ):
            return {"todo": todo.key, "reopened": reason}

        work = facts.evidence(Role.WORKER)
        run = run._replace(head_commit=work[0].commit if work else None)
        if run.adopts and not run.head_commit:
            run = run._replace(head_commit=run.start_commit)
        if work and not objections(facts, Role.WORKER) and _was_edited(pipeline, whole):
            self._landing.verify_again(todo, run)
            return {"todo": todo.key, "again": "the pipeline was edited meanwhile"}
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
        if not verdict.passed and any(each.landed is Landed.BASE_MOVED for each in facts.history):
            merged = (
                f"The work passed alone, but not once it was merged onto {run.lands_on} "
                f"({short(run.base_commit)}). What follows is about that merge."
            )
            verdict = replace(verdict, reasons=[merged, *verdict.reasons])
        gave_up = proof.in_repository and any(each.exit_status == GAVE_UP for each in work)
        if verdict.passed and pipeline.lands and run.lands_on:
            self._landing.begin(todo, run, verdict)
        else:
            may_retry = not gave_up and not any(step.is_unknown for step in facts.steps)
            self._conclusion.record(pipeline, todo, run, verdict, may_retry=may_retry)
        return {"todo": todo.key, "passed": verdict.passed, "reasons": verdict.reasons[:3]}


def _awaits_verdict(run: RunRecord, todo: TodoRecord, call: StepCall) -> bool:
    return (
        run.ended_at is None
        and run.stage in (Stage.WORK, Stage.VALIDATE, Stage.LAND)
        and (todo.pipeline, run.round) == (call.pipeline, call.round)
    )


def _was_edited(pipeline: Pipeline, whole: WholeRun) -> bool:
    """Whether a step went by what the file said before its last edit.

    Hosts may have files that differ for good, so a difference alone would never let the run end.
    """
    if pipeline.lands and whole.run.lands_on is None:
        return True
    now = max(each.updated_at for each in whole.operations)
    since_edit = time.time() - pipeline.edited_at - _SLACK_SECONDS
    return pipeline.proof.in_repository and any(
        row.round == whole.run.round
        and row.step != Role.PREPARE
        and row.definition not in (None, pipeline.definition)
        and (now - row.started_at).total_seconds() > since_edit
        for row in whole.evidence
    )


def _why_approved_work_never_began(run: RunRecord, facts: RunFacts) -> str | None:
    # A run in its first round has inherited its approval from one that used it.
    if run.approved_by is None or run.round == 1 or run.adopts:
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
