"""Moves a run on once a step has ended, by what Postgres says of it. Safe to repeat."""

from ....models import operations
from ....models.pipelines import evidence
from ....models.pipelines.evidence import WholeRun
from ....models.pipelines.runs import Stage
from ....models.postgres.database import Database
from ..evidence import Role
from ..judge.judge import objections
from ..pipeline import Pipeline
from ..storage import todo_of
from ..verdict import Verdict
from . import run_facts
from .conclusion import Conclusion
from .dispatch import Dispatch, StepCall
from .landing import Landing
from .plan_review import Plans

# The chord's members and the verifier are followed by the canvas itself.
_ENDS_A_STAGE = {Role.PREPARE: Stage.PREPARE, Role.PLANNER: Stage.PLAN}


class Progress:
    def __init__(
        self,
        database: Database,
        dispatch: Dispatch,
        plans: Plans,
        conclusion: Conclusion,
        landing: Landing,
    ) -> None:
        self._database, self._dispatch = database, dispatch
        self._plans, self._conclusion, self._landing = plans, conclusion, landing

    def has_ended(self, call: StepCall) -> bool:
        operation = operations.read(self._database, call.key)
        return operation is not None and operation.is_concluded

    def after(self, pipeline: Pipeline, call: StepCall, *, succeeded: bool) -> None:
        role = Role.of(call.step)
        lost_validator = role is Role.VALIDATOR and not succeeded
        if role not in _ENDS_A_STAGE and not lost_validator:
            return
        whole = evidence.whole_run(self._database, call.run_id)
        if whole is None or whole.run.ended_at is not None or whole.run.round != call.round:
            return
        run, todo = whole.run, whole.todo
        if lost_validator and run.stage == Stage.LAND:
            self._landing.try_later(todo, run)
        elif lost_validator:
            reason = f"The validator did not finish: see the operation {call.key}."
            verdict = Verdict(passed=False, reasons=[reason])
            self._conclusion.record(pipeline, todo, run, verdict)
        elif run.stage == _ENDS_A_STAGE[role]:
            self._next_stage(pipeline, whole)

    def _next_stage(self, pipeline: Pipeline, whole: WholeRun) -> None:
        run, todo, facts = whole.run, whole.todo, run_facts.gather(self._database, whole)
        if objections(facts, Role.PREPARE, Role.PLANNER):
            to = run._replace(stage=Stage.VALIDATE.value)
        elif run.stage == Stage.PLAN:
            plan = facts.evidence(Role.PLANNER)[0].plan or ""
            self._plans.submit(todo, run, plan, pipeline.review_timeout)
            return
        else:
            [prepared] = facts.evidence(Role.PREPARE)
            needs_plan = pipeline.runner.has_planner and not (facts.approval or run.adopts)
            to = run._replace(
                stage=Stage.PLAN.value if needs_plan else Stage.WORK.value,
                steps=[Role.PLANNER.value] if needs_plan else pipeline.work_steps(todo_of(todo)),
                queue=pipeline.queue,
                branch=prepared.branch,
                base_commit=prepared.base_commit,
                admitted=True,
                fenced=run.fenced or pipeline.is_fenced,
                lands_on=prepared.lands_on,
            )
        with self._database.atomic() as transaction:
            self._dispatch.advance(transaction, todo, run, to)
