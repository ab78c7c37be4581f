"""One attempt at one step: does it, and writes its evidence before the guard writes its receipt."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ....models.pipelines import evidence, line, runs, todos
from ....models.pipelines.baselines import Owner
from ....models.pipelines.evidence import NewEvidence, WholeRun
from ....models.pipelines.runs import RunRecord
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ...base.persistence import persistently
from ...errors import NotApplied, Unavailable
from ..evidence import WAS_STOPPED, Findings, Role
from ..judge.judge import objections
from ..pipeline import Pipeline
from ..python_runner import raised
from ..registry import Registry
from ..runner import CannotStart, Order, Stopped
from ..storage import dump_findings, todo_of
from ..values import Assignment
from . import run_facts
from .dispatch import StepCall
from .live_output import LiveOutput
from .shared_baseline import shared_baseline
from .turns import Turns

_LOOK_EVERY_SECONDS = 1.0


class StepAttempt:
    def __init__(
        self,
        database: Database,
        registry: Registry,
        turns: Turns,
        pipeline: Pipeline,
        call: StepCall,
        attempt: int,
        output_limit: int,
    ) -> None:
        self._database, self._pipeline = database, pipeline
        self._registry, self._turns = registry, turns
        self._call, self._attempt, self._role = call, attempt, Role.of(call.step)
        self._output = LiveOutput(database, call.run_id, call.step, output_limit)
        self._redactor = pipeline.runner.redactor()
        self._has_effect = self._role is Role.WORKER and pipeline.effect is not None
        self._started = self._looked = time.monotonic()

    def run(self) -> dict[str, Any]:
        """The step's receipt. It tells a person how the step went; no later step reads it."""
        call = self._call
        found = persistently(self._read, call.key)
        if found is None or not self._is_owed(found.run, found.todo):
            # After an attempt that may have had its effect, a receipt would claim too much.
            if self._has_effect and self._attempt > 1:
                raise NotApplied("its run has ended", retry=False)
            return {"skipped": "its run has ended"}
        todo = found.todo
        if not persistently(partial(self._has_its_turn, found), call.key):
            return {"skipped": "its run waits"}
        try:
            findings = self._perform(found)
        except CannotStart as error:
            is_untouched = self._attempt == 1 or self._role is Role.PREPARE
            findings = Findings(problem=f"could not start: {error}", never_began=is_untouched)
        except Stopped:
            self._record(todo, Findings(problem=WAS_STOPPED))
            # A return could be taken for a late success, and settle a step that is being run again.
            raise NotApplied("it was cancelled or taken over", countdown=0) from None
        except Exception as error:
            findings = raised(error)
            self._output.write(self._redactor(findings.output))
            if self._has_effect:
                self._record(todo, findings)
                raise
        if findings is None:
            return {"skipped": "an earlier step failed"}
        self._record(todo, findings)
        return {"todo": todo.key, "step": call.step, "ok": findings.succeeded}

    def _read(self) -> WholeRun | None:
        """Only the verifier needs to know what the other steps did."""
        runs.note_served(self._database, self._call.run_id)
        if self._role is Role.VERIFIER:
            return evidence.whole_run(self._database, self._call.run_id)
        found = runs.read(self._database, self._call.run_id)
        return found and WholeRun(*found)

    def _has_its_turn(self, found: WholeRun) -> bool:
        if self._role is Role.PREPARE and not found.run.admitted:
            return self._turns.ask(self._pipeline, found.run, found.todo)
        if self._pipeline.takes_turns:
            # This run has a worker now, so the next that is free may go to another.
            self._turns.call_next(self._pipeline)
        return True

    def _is_owed(self, run: RunRecord, todo: TodoRecord) -> bool:
        call = self._call
        return (
            run.ended_at is None
            and (todo.pipeline, run.round) == (call.pipeline, call.round)
            and (self._role is Role.PREPARE or call.step in run.steps)
        )

    def _perform(self, whole: WholeRun) -> Findings | None:
        runner, order = self._pipeline.runner, self._order(whole.run, whole.todo)
        if self._role is Role.PREPARE:
            return runner.prepare(order)
        if self._role is Role.PLANNER:
            findings = runner.plan(order)
            if findings.succeeded and not (findings.plan or "").strip():
                return replace(findings, problem="wrote no plan")
            return findings
        if self._role is Role.WORKER:
            if self._call.step not in runner.workers:
                return Findings(problem="is no longer part of the pipeline")
            return runner.work(order, self._call.step)
        if self._role is Role.BASELINE:
            return self._baseline(order, whole)
        if self._role is Role.LANDER:
            return runner.land(order)
        facts = persistently(partial(run_facts.gather, self._database, whole), self._call.key)
        if objections(facts, Role.WORKER, Role.BASELINE):
            return None
        if order.proof.hidden_tests:
            read = partial(todos.hidden_tests, self._database, whole.todo.id)
            texts = json.loads(persistently(read, self._call.key) or "{}")
            order = replace(order, hidden_tests=texts)
        on_base = [trial for step in facts.evidence(Role.BASELINE) for trial in step.trials]
        return runner.verify(replace(order, baseline=on_base), facts.evidence(Role.WORKER))

    def _baseline(self, order: Order, whole: WholeRun) -> Findings:
        pipeline, call = self._pipeline, self._call
        if pipeline.set_up is None:
            return pipeline.runner.baseline(order)
        # Whoever starts a follow-up may have mended what the verifier needs.
        not_before = whole.run.started_at if whole.todo.follows and whole.run.number == 1 else None
        me = Owner(call.run_id, call.round, self._attempt)
        run = pipeline.runner.baseline
        return shared_baseline(self._database, pipeline.set_up, order, me, not_before, run)

    def _earlier_work(self, keys: list[str]) -> list[tuple[str, str]]:
        """A todo of another repository, or of Python functions, only has to come first."""
        known = self._registry.all()
        before = persistently(partial(line.predecessors, self._database, keys), self._call.key)
        return [
            (each.branch, each.commit)
            for each in before
            if each.branch and each.commit
            if known.get(each.pipeline, self._pipeline).repo == self._pipeline.repo
        ]

    def _order(self, run: RunRecord, record: TodoRecord) -> Order:
        todo = todo_of(record)
        feedback = run.plan_feedback if self._role is Role.PLANNER else ""
        return Order(
            assignment=Assignment(
                todo=todo,
                params=todo.params,
                run_id=run.id,
                plan=run.plan,
                feedback=feedback or run.feedback,
            ),
            proof=self._pipeline.proof_for(todo),
            base_commit=run.base_commit,
            start_commit=run.start_commit,
            adopts=run.adopts,
            branch=run.branch,
            builds_on=self._earlier_work(todo.after) if todo.after else (),
            head_commit=run.head_commit,
            lands_on=run.lands_on,
            may_land=self._may_land,
            is_retry=self._attempt > 1 or run.number > 1,
            should_stop=self._should_stop,
            confirm=self._confirm,
            log=self._output.write,
        )

    def _is_wanted(self) -> bool:
        return runs.is_wanted(self._database, self._call.run_id, self._call.key, self._attempt)

    def _should_stop(self) -> bool:
        if time.monotonic() - self._looked >= _LOOK_EVERY_SECONDS:
            self._looked = time.monotonic()
            with suppress(Unavailable):
                return not self._is_wanted()
        return False

    def _confirm(self) -> None:
        if not persistently(self._is_wanted, self._call.key):
            raise Stopped

    def _may_land(self) -> bool:
        found = persistently(partial(runs.read, self._database, self._call.run_id), self._call.key)
        return found is not None and found[0].cancelled_by is None

    def _record(self, todo: TodoRecord, findings: Findings) -> None:
        call, text = self._call, dump_findings(findings, self._redactor)
        event = {"run": call.run_id, "step": call.step, "ok": findings.succeeded}
        new = NewEvidence(
            run_id=call.run_id,
            round=call.round,
            step=call.step,
            attempt=self._attempt,
            seconds=time.monotonic() - self._started,
            findings=text,
            todo_key=todo.key,
            event_type=f"run.{self._role}",
            event_data=json.dumps(event),
            definition=self._pipeline.definition,
        )
        persistently(partial(evidence.append, self._database, new), call.key)
