"""Records new todos, each with its first run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.pipeline_file import PIPELINE_NAME, nearest
from ...config.settings import Settings
from ...models.pipelines import line, todos
from ...models.pipelines.runs import RunRecord
from ...models.pipelines.todos import NewTodo, TodoRecord
from ...models.postgres.statement import Executor
from ..definitions.keys import valid_key
from ..errors import InvalidCall, NotFound
from .flow.dispatch import Dispatch, new_id
from .flow.turns import NEVER_DONE
from .registry import Registry
from .requests import dump_request, valid_title
from .terms import valid_terms
from .values import TodoState


@dataclass(frozen=True)
class Request:
    """What `todos.add` takes, not yet checked."""

    title: str
    pipeline: str
    key: str | None = None
    params: Mapping[str, Any] | None = None
    body: str = ""
    must_pass: Sequence[str] = ()
    may_break: Sequence[str] = ()
    hidden_tests: Mapping[str, str] | None = None
    after: Sequence[str] = ()
    base: str | None = None
    proof: str | None = None


class Intake:
    def __init__(self, registry: Registry, dispatch: Dispatch, settings: Settings) -> None:
        self._registry, self._dispatch, self._settings = registry, dispatch, settings

    def check(self, asked: Request) -> NewTodo:
        todo_id, limit = new_id(), self._settings.max_argument_bytes
        key = f"todo:{todo_id}" if asked.key is None else valid_key(asked.key)
        title, name = valid_title(asked.title), self._known(asked.pipeline)
        request = dump_request(
            *(asked.body, asked.params, asked.must_pass, asked.may_break),
            limit=limit,
            depth=self._settings.max_argument_depth,
        )
        terms = valid_terms(asked.hidden_tests, asked.after, asked.base, asked.proof, limit=limit)
        if key in (terms.predecessors or ()):
            raise InvalidCall(f"`after` has a cycle: {key} → {key}.")
        pipeline = self._registry.get(name)
        if terms.terms and pipeline and not pipeline.proof.in_repository:
            raise InvalidCall(
                f"{name!r} is a pipeline of Python functions. Only a pipeline of commands takes "
                "`hidden_tests`, `base` or `proof`."
            )
        state = self.first_state(name, terms.predecessors)
        return NewTodo(todo_id, key, title, name, state.value, request, None, *terms)

    def first_state(self, name: str, predecessors: list[str] | None = None) -> TodoState:
        """One that is likely to wait stays open until a worker admits it."""
        pipeline = self._registry.get(name)
        may_wait = predecessors or (pipeline and pipeline.max_active)
        return TodoState.OPEN if may_wait else TodoState.RUNNING

    def record(self, executor: Executor, new: NewTodo) -> tuple[TodoRecord, RunRecord] | None:
        """None if the key is in use. Call it atomically."""
        record = todos.insert(executor, new)
        if record is None:
            return None
        if new.predecessors:
            _check_predecessors(executor, new.predecessors)
        return record, self._dispatch.begin(executor, record)

    def _known(self, pipeline: object) -> str:
        """A process that defines no pipeline only adds todos, and cannot check their names."""
        if not isinstance(pipeline, str) or not PIPELINE_NAME.fullmatch(pipeline):
            raise InvalidCall(f"`pipeline` must be a pipeline's name, not {pipeline!r:.100}.")
        known = self._registry.all()
        if known and pipeline not in known:
            raise NotFound(f"There is no pipeline {pipeline!r}; {nearest(pipeline, known)}")
        return pipeline


def differences(executor: Executor, first: TodoRecord, new: NewTodo) -> list[str]:
    """What `new` asks otherwise than the todo that has its key. Nothing, if that is erased."""
    if first.erased_at is not None:
        return []
    hidden_tests = todos.hidden_tests(executor, first.id) if first.terms else None
    pairs = {
        "title": (first.title, new.title),
        "pipeline": (first.pipeline, new.pipeline),
        "body, params, must_pass or may_break": (first.request, new.request),
        "base, proof or hidden_tests": ((first.terms, hidden_tests), (new.terms, new.hidden_tests)),
        "after": (first.predecessors, new.predecessors),
    }
    return [name for name, (was, now) in pairs.items() if was != now]


def _check_predecessors(executor: Executor, keys: list[str]) -> None:
    found = {each.named: each for each in line.predecessors(executor, keys)}
    for key in keys:
        if key not in found:
            raise NotFound(f"`after` names {key!r}, and no todo has that key. Add that one first.")
        if found[key].state in NEVER_DONE:
            raise InvalidCall(
                f"`after` names {key!r}, which will never be done: "
                f"{found[key].key} is {found[key].state}."
            )
