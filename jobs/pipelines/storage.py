"""Turns findings and verdicts into stored text, free of secrets, and rows into snapshots."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import accumulate
from typing import Any

from pydantic import TypeAdapter

from ...models.pipelines import comments, evidence, runs, verdicts
from ...models.pipelines.evidence import EvidenceRecord
from ...models.pipelines.runs import RunRecord
from ...models.pipelines.todos import TodoRecord, with_requests
from ...models.postgres.statement import Executor
from ..base.redaction import Redactor
from ..base.text import storable
from .evidence import Edit, Findings, Recorded, Result, Role, Trial, merge
from .values import ChangedFile, Comment, Evidence, Run, Todo, TodoState
from .verdict import Verdict
from .waiting import waits_for

_TODOS_AT_ONCE = 16


def dump_findings(findings: Findings, redactor: Redactor) -> str:
    """Commits, hashes and outcomes stay; all text that a step could choose is cleaned."""
    for_prose = redactor.for_prose()

    def clean(text: str) -> str:
        return storable(redactor(text))

    def clean_prose(text: str) -> str:
        return storable(for_prose(text))

    cleaned = replace(
        findings,
        problem=findings.problem and clean(findings.problem),
        output=clean(findings.output),
        plan=findings.plan and clean_prose(findings.plan),
        summary=clean_prose(findings.summary),
        data=_clean_data(findings.data, clean_prose),
        files={clean(path): digest for path, digest in findings.files.items()},
        diff=storable(findings.diff),
        changes=tuple(replace(change, path=clean(change.path)) for change in findings.changes),
        trials=tuple(_clean_trial(trial, redactor, clean) for trial in findings.trials),
        probes=tuple(_clean_trial(trial, redactor, clean) for trial in findings.probes),
        edits={clean(test): Edit(clean(at), own) for test, (at, own) in findings.edits.items()},
    )
    return _findings().dump_json(cleaned, exclude_defaults=True).decode()


def dump_verdict(verdict: Verdict) -> str:
    return json.dumps({name: value for name, value in vars(verdict).items() if name != "passed"})


def load_verdict(notes: str, passed: bool) -> Verdict:
    return Verdict(passed=passed, **json.loads(notes))


def load_findings(text: str) -> Findings:
    try:
        return _findings().validate_json(text, strict=True)
    except ValueError:
        return Findings(problem="has evidence that is malformed")


def evidence_of(todo: TodoRecord, record: EvidenceRecord) -> Recorded:
    return Recorded(
        **vars(load_findings(record.findings)),
        id=record.id,
        todo=todo.key,
        pipeline=todo.pipeline,
        run=record.run_id,
        step=record.step,
        attempt=record.attempt,
        started_at=record.started_at,
        ended_at=record.ended_at,
    )


def run_of(
    todo: TodoRecord, run: RunRecord, found: Iterable[Recorded] = (), verdict: Verdict | None = None
) -> Run:
    shown = list(map(_for_users, found))
    was_pushed = any(each.commit for each in shown if each.step == Role.WORKER)
    # A live run's branch is where its work will be.
    has_branch = run.ended_at is None or run.head_commit or run.start_commit or was_pushed
    return Run(
        id=run.id,
        number=run.number,
        pipeline=todo.pipeline,
        started_at=run.started_at,
        ended_at=run.ended_at,
        evidence=shown,
        verdict=verdict,
        plan=run.plan,
        branch=run.branch if has_branch else None,
        base_commit=run.base_commit,
        commit=run.head_commit,
    )


def todo_of(record: TodoRecord) -> Todo:
    """The todo alone, without its runs and comments."""
    columns = {**record._asdict(), "state": TodoState(record.state)}
    request = json.loads(columns.pop("request"))
    request |= json.loads(columns.pop("terms") or "{}")
    request["after"] = list(columns.pop("predecessors") or ())
    if given := json.loads(columns.pop("rejudging") or "{}"):
        request["may_break"] = list(dict.fromkeys([*request["may_break"], *given["may_break"]]))
        request |= {"proof": given["proof"] or request.get("proof"), "rejudged_by": given["by"]}
    return Todo(**columns, **request)


def whole_todos(
    executor: Executor, records: Sequence[TodoRecord], *, with_evidence: bool = True
) -> list[Todo]:
    by_id = {record.id: record for record in records}
    their_runs = runs.of_todos(executor, list(by_id))
    run_ids = [run.id for run in their_runs]
    judged = {
        run_id: load_verdict(notes, passed)
        for run_id, (passed, notes) in verdicts.of_runs(executor, run_ids).items()
    }
    rows = defaultdict(list)
    for row in evidence.of_runs(executor, run_ids) if with_evidence else ():
        rows[row.run_id].append(row)

    todos = {todo_id: todo_of(record) for todo_id, record in by_id.items()}
    for run in their_runs:
        todo = by_id[run.todo_id]
        found = (evidence_of(todo, row) for row in rows[run.id])
        todos[run.todo_id].runs.append(run_of(todo, run, found, judged.get(run.id)))
        if not run.ended_at:
            todos[todo.id] = replace(todos[todo.id], waits_for=waits_for(executor, todo, run))
        elif run.lands_on and todo.state == TodoState.DONE:
            todos[todo.id] = replace(todos[todo.id], landed_on=run.lands_on)
    for todo_id, text, at in comments.of_todos(executor, list(by_id)):
        todos[todo_id].comments.append(Comment(text, at))
    return list(todos.values())


def each_todo(
    executor: Executor, found: Sequence[TodoRecord], *, with_evidence: bool = True
) -> Iterator[Todo]:
    """For a page, which comes without requests. A few at a time, since each can be large."""
    for first in range(0, len(found), _TODOS_AT_ONCE):
        records = with_requests(executor, found[first : first + _TODOS_AT_ONCE])
        yield from whole_todos(executor, records, with_evidence=with_evidence)


def _for_users(recorded: Recorded) -> Evidence:
    """Leaves out the validator's working data, whose shape must stay free to change."""
    shown = {field.name: getattr(recorded, field.name) for field in fields(Evidence)}
    shown["changes"] = [ChangedFile(change.path, change.status) for change in recorded.changes]
    return Evidence(**shown)


@cache
def _findings() -> TypeAdapter[Findings]:
    return TypeAdapter(Findings)


def _clean_data(data: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {clean(key): _clean_data(value, clean) for key, value in data.items()}
    if isinstance(data, list):
        return [_clean_data(item, clean) for item in data]
    return clean(data) if isinstance(data, str) else data


def _clean_trial(trial: Trial, redactor: Redactor, clean: Callable[[str], str]) -> Trial:
    # One search through all the texts is far quicker than one through each of 100,000.
    texts = list({text for each in trial.results for text in (each.id, each.detail, each.place)})
    joined = "\n".join(texts)
    starts = list(accumulate((len(text) + 1 for text in texts), initial=0))
    suspects = set() if storable(joined) == joined else set(texts)
    for start, end in redactor.spans(joined):
        suspects.update(texts[bisect_right(starts, start) - 1 : bisect_right(starts, end)])
    results = trial.results
    if suspects:
        to = {text: clean(text) for text in suspects}.get
        results = merge(
            Result(to(test, test), outcome, to(detail, detail), to(place, place), load_failure)
            for test, outcome, detail, place, load_failure in results
        )
    problem, subjects = trial.problem and clean(trial.problem), tuple(map(clean, trial.subjects))
    return replace(trial, results=results, problem=problem, subjects=subjects)
