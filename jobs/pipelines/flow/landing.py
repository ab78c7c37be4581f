"""Takes a run whose verdict has passed onto its base. The verdict is held until then."""

from dataclasses import replace
from typing import Any

from ....models.pipelines import runs, todos
from ....models.pipelines.evidence import WholeRun
from ....models.pipelines.runs import RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ..evidence import Landed, Role
from ..judge.wording import sentence, short
from ..pipeline import Pipeline
from ..storage import dump_verdict, load_verdict
from ..verdict import Verdict
from . import run_facts
from .conclusion import Conclusion
from .dispatch import Dispatch


class Landing:
    def __init__(self, database: Database, dispatch: Dispatch, conclusion: Conclusion) -> None:
        self._database, self._dispatch, self._conclusion = database, dispatch, conclusion

    def begin(self, todo: TodoRecord, run: RunRecord, verdict: Verdict) -> None:
        to = run._replace(
            round=run.round + 1,
            stage=Stage.LAND.value,
            steps=[Role.LANDER.value],
            held_verdict=dump_verdict(verdict),
        )
        with self._database.atomic() as transaction:
            todos.read(transaction, todo.key, lock=True)
            self._dispatch.advance(transaction, todo, run, to)

    def settle(self, pipeline: Pipeline, whole: WholeRun) -> dict[str, Any]:
        """Acts on what the lander found. Safe to repeat."""
        run, todo = whole.run, whole.todo
        held = load_verdict(run.held_verdict or "{}", passed=True)
        found = next(iter(run_facts.gather(self._database, whole).evidence(Role.LANDER)), None)
        outcome = found.landed if found and found.landed else Landed.UNKNOWN
        if outcome is Landed.YES:
            said = (
                f"Landed on {run.lands_on}: {short(run.head_commit)}, the commit that was verified."
            )
            verdict = replace(held, checked=[*held.checked, said])
            self._conclusion.record(pipeline, todo, run, verdict, landed_on=run.lands_on)
        elif found is None or outcome is Landed.UNKNOWN:
            self.try_later(todo, run)
        elif outcome is Landed.BASE_MOVED:
            moved = run._replace(base_commit=found.base_commit, head_commit=found.commit)
            self.verify_again(todo, moved)
        else:
            reason = sentence(f"The work passed, but {found.problem}")
            self._conclusion.record(
                *(pipeline, todo, run, replace(held, passed=False, reasons=[reason])),
                may_retry=outcome is Landed.CONFLICT,
                afresh=True,
            )
        return {"todo": todo.key, "landed": outcome.value}

    def try_later(self, todo: TodoRecord, run: RunRecord) -> None:
        """The push may have been made, so the run cannot fail. `stranded.py` sends the round."""
        doubt = (
            f" Whether {short(run.head_commit)} reached {run.lands_on} is not known: look there."
        )
        with self._database.atomic() as transaction:
            if not self._conclusion.cancel_if_asked(transaction, todo, run, doubt):
                runs.advance(transaction, run, run._replace(round=run.round + 1))

    def verify_again(self, todo: TodoRecord, run: RunRecord) -> None:
        """Has the run's head judged in a new round, in which no worker runs."""
        to = run._replace(
            round=run.round + 1,
            stage=Stage.PREPARE.value,
            steps=[],
            admitted=True,
            adopts=True,
            start_commit=run.head_commit,
            held_verdict=None,
        )
        with self._database.atomic() as transaction:
            if not self._conclusion.cancel_if_asked(transaction, todo, run):
                self._dispatch.advance(transaction, todo, run, to)
