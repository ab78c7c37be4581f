"""Frozen snapshots of a todo and its runs, and what a pipeline's functions take and return."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from .verdict import Verdict


@dataclass(frozen=True)
class Work:
    """A worker's claim of what it did. The runtime records it, and hashes each of `files`."""

    summary: str = ""
    data: Any = field(default_factory=dict)
    files: Sequence[str | os.PathLike[str]] = ()


@dataclass(frozen=True)
class Check:
    """One thing that a verifier or a rule looked at. `passed` must be a real boolean."""

    name: str
    passed: bool
    detail: str = ""


class TodoState(StrEnum):
    OPEN = "open"
    RUNNING = "running"
    AWAITING_REVIEW = "awaiting_review"
    DONE = "done"
    FAILED = "failed"
    DENIED = "denied"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (TodoState.OPEN, TodoState.RUNNING, TodoState.AWAITING_REVIEW)


@dataclass(frozen=True)
class Comment:
    text: str
    at: datetime


@dataclass(frozen=True)
class ChangedFile:
    path: str
    # As git says it: A(dded), M(odified), D(eleted) or T(ype changed).
    status: str


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Whose a piece of evidence is, and the database's times for it."""

    id: int
    todo: str
    pipeline: str
    run: str
    step: str
    attempt: int
    started_at: datetime
    ended_at: datetime


@dataclass(frozen=True, kw_only=True)
class Evidence(Origin):
    """What the runtime recorded of one attempt at a step, without its secrets."""

    succeeded: bool
    exit_status: int | None
    problem: str | None
    output: str
    plan: str | None
    summary: str
    data: Any
    files: Mapping[str, str]
    branch: str | None
    base_commit: str | None
    commit: str | None
    diff: str
    changes: list[ChangedFile]
    checks: list[Check]
    verifier_exit_status: int | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """One try at a todo. `verdict` is `None` until the validator has spoken."""

    id: str
    number: int
    pipeline: str
    started_at: datetime
    ended_at: datetime | None = None
    evidence: list[Evidence] = field(default_factory=list, repr=False)
    verdict: Verdict | None = None
    plan: str | None = None
    branch: str | None = None
    base_commit: str | None = None
    commit: str | None = None


@dataclass(frozen=True, kw_only=True)
class Todo:
    """`runs` and `comments` are oldest first. `follow_up`, `follows` and `after` are keys of todos.

    `hidden_tests` has only paths. `base` and `proof` are `None` where the pipeline's hold.
    """

    id: str
    key: str
    title: str
    pipeline: str
    state: TodoState
    created_at: datetime
    updated_at: datetime
    body: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)
    must_pass: list[str] = field(default_factory=list)
    may_break: list[str] = field(default_factory=list)
    comments: list[Comment] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    follow_up: str | None = None
    follows: str | None = None
    erased_at: datetime | None = None
    hidden_tests: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    base: str | None = None
    proof: str | None = None
    rejudged_by: str | None = None
    # A phrase, such as "its turn" or the keys of todos.
    waits_for: str | None = None
    # The branch that has its last run's commit.
    landed_on: str | None = None


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What a planner, a worker or a verifier is asked to do.

    A worker gets the approved `plan`, and as `feedback` why the run before failed. A planner gets
    the `plan` that was sent back, if any, with the reviewer's `feedback`.
    """

    todo: Todo
    params: Mapping[str, Any]
    run_id: str
    plan: str | None = None
    feedback: str = ""
