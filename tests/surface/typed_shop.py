"""An application with annotations. Only mypy reads it; each `type: ignore` must be needed."""

from typing import assert_never, assert_type

from celery import Celery  # type: ignore[import-untyped]
from sqlalchemy.orm import Session

from onceproof import (
    Applied,
    Assignment,
    Check,
    CurrentOperation,
    Event,
    Evidence,
    Onceproof,
    OnceTask,
    Operation,
    Review,
    Run,
    State,
    Todo,
    TodoState,
    Verdict,
    Work,
    current_operation,
)
from onceproof.testing import Isolation, drain, isolated

once = Onceproof(Celery("shop"))


def find_charge(order_id: int, cents: int) -> Applied | None:
    return Applied(cents)


@once.task(key="charge:{order_id}", effect="idempotent", reconcile=find_charge)
def charge(order_id: int, cents: int) -> str:
    return current_operation().idempotency_key


@once.task(effect="transactional", bind=True)
def credit(self: OnceTask) -> None:
    assert_type(current_operation().session, Session)


def buy_label(step: CurrentOperation) -> str:
    return step.idempotency_key


@once.task(effect="steps")
def ship() -> None:
    assert_type(current_operation().step("label", buy_label, effect="idempotent"), str)
    assert_type(current_operation().step("weigh", weigh), float)


async def weigh(step: CurrentOperation) -> float:
    return 1.5


@once.task(effect="steps", bind=True)
async def pack(self: OnceTask, order_id: int, *, gift: bool = False) -> float:
    assert_type(await current_operation().step_async("label", buy_label), str)
    return assert_type(await current_operation().step_async("weigh", weigh), float)


@once.task
async def greet(name: str) -> str:
    return name


@once.task
def alert(request: object, error: Exception, traceback: str, team: str) -> None: ...


@once.task(pydantic=True)
def refund(order: Work) -> None: ...


def right_calls() -> OnceTask:
    assert_type(charge(7, cents=1200), str)
    assert_type(pack(7, gift=True), float)
    assert_type(greet("Ann"), str)
    credit.delay()
    refund.delay({"summary": "plain data"})
    charge.apply_async((7, 1200), countdown=3, link_error=alert.s("billing"))
    (pack.si(7) | charge.s(1200) | charge.s(cents=5) | greet.s() | pack.s(gift=True)).delay()
    return charge


def wrong_calls() -> None:
    charge("7", 1200)  # type: ignore[arg-type]
    charge.delay(7)  # type: ignore[call-arg]
    charge.delay(7, "1200")  # type: ignore[arg-type]
    charge.delay_on_commit(7, cent=1200)  # type: ignore[call-arg]
    charge.s("7", 1200)  # type: ignore[call-overload]
    charge.s("1200")  # type: ignore[call-overload]
    charge.s(7, 1200, 3)  # type: ignore[call-overload]
    charge.s(7, cent=1200)  # type: ignore[call-overload]
    charge.si(1200)  # type: ignore[call-arg]
    credit.delay(1)  # type: ignore[call-arg]
    pack.delay(7, True)  # type: ignore[call-arg]
    pack.s(gift="yes")  # type: ignore[call-overload]
    greet.delay(7)  # type: ignore[arg-type]
    greet.s(7)  # type: ignore[call-overload]


@once.task
def announce(event: dict[str, object]) -> None:
    once.publish(ship.s())


def check_out(session: Session) -> Operation:
    charge.delay(7, 1200)
    return once.enqueue(charge.s(7, 1200), session=session)


def settle() -> list[Event]:
    for operation in once.operations.list(state=State.OUTCOME_UNKNOWN):
        if operation.state == "outcome_unknown":
            once.operations.resolve(operation, "applied", by="on-call")
    once.operations.retry("charge:7")  # type: ignore[arg-type]
    return once.events.list()


def button(review: Review) -> str | None:
    if review.state == "pending":  # type: ignore[comparison-overlap]
        return None
    return once.reviews.tokens(review.key, review.version).approve


def inbox() -> list[str | None]:
    return [button(review) for review in once.reviews.list(state="open")]


def export(assignment: Assignment) -> Work:
    return Work(summary=assignment.todo.title, data={"rows": 3}, files=["rows.csv"])


def recount(assignment: Assignment, work: list[Work]) -> list[Check]:
    return [Check("rows", passed=work[0].data["rows"] == 3)]


def paths(evidence: Evidence) -> list[str]:
    return [change.path for change in evidence.changes]


def is_small(run: Run) -> Check:
    return Check("small", all(len(paths(evidence)) < 10 for evidence in run.evidence))


def headline(verdict: Verdict | None) -> str:
    return verdict.reasons[0] if verdict and not verdict.passed else ""


def colour(state: TodoState) -> str:
    match state:
        case TodoState.DONE:
            return "green"
        case TodoState.OPEN | TodoState.RUNNING | TodoState.AWAITING_REVIEW:
            return "blue"
        case TodoState.FAILED | TodoState.DENIED | TodoState.EXPIRED | TodoState.CANCELLED:
            return "red"
    assert_never(state)


def page(todo: Todo) -> list[str]:
    return [colour(todo.state), headline(todo.runs[-1].verdict), *(c.text for c in todo.comments)]


def rehearse() -> list[Operation]:
    with isolated(once) as isolation:
        assert_type(isolation, Isolation)
        return drain()


once.pipeline("export", workers=[export], verifier=recount, rules=[is_small])
once.events.subscribe("todo.done", announce)
