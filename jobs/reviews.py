"""`once.reviews`: one mechanism for calls and plans that a person must approve."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Protocol, cast, get_args

from ..models import reviews
from ..models.admin import search
from ..models.postgres.database import Database
from ..models.postgres.statement import Executor
from ..models.reviews import ReviewRecord
from .base.masking import masked_repr
from .base.redaction import redact_prose
from .base.text import person, storable
from .base.waiting import page_size
from .definitions.keys import stored_key
from .errors import InvalidCall, NotFound, StaleDecision
from .snapshots import Review, ReviewKind, ReviewState, ReviewTokens

_STATES = get_args(ReviewState)
_LONGEST_REASON = 100_000
_EXPIRED_AT_ONCE = 100


class Subjects(Protocol):
    """One kind of thing that can be reviewed. Both methods run in the decision's transaction."""

    can_be_revised: bool

    def lock(self, executor: Executor, key: str) -> None:
        """Locks the thing's own row, which every writer does before it touches the review."""

    def decided(self, executor: Executor, review: ReviewRecord) -> None:
        """Acts on a review that has just become approved, denied, superseded or expired."""


class Reviews:
    def __init__(self, database: Database, kinds: Mapping[str, Subjects], max_page: int) -> None:
        self._database = database
        self._kinds = kinds
        self._max_page = max_page

    def get(self, key: str) -> Review | None:
        """The latest version, decided or not."""
        history = reviews.history(self._database, stored_key(key))
        return _snapshot(history[-1]) if history else None

    def list(
        self,
        state: str | None = None,
        since: datetime | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[Review]:
        """Each key's latest version, newest first. `after` is the last key of the page before."""
        if state is not None and state not in _STATES:
            raise InvalidCall(
                f"{state!r} is not a state of a review. They are: {', '.join(_STATES)}."
            )
        if not isinstance(since, datetime | None):
            raise InvalidCall(f"`since` must be a datetime, not {type(since).__name__}.")
        limit = page_size(limit, self._max_page)
        place = None
        if after is not None:
            if (last := self.get(after)) is None:
                raise NotFound(f"No review has the key {after!r}, so no page follows it.")
            place = last.opened_at, last.key
        found = search.latest_reviews(
            self._database, state and str(state), since and since.astimezone(), limit, place
        )
        return [_snapshot(review) for review in found]

    def approve(
        self, key: str, version: int, by: str, reason: str = "", *, session: object = None
    ) -> Review:
        return self._decide(key, version, "approved", by, _text(reason, "reason") or None, session)

    def deny(
        self, key: str, version: int, by: str, reason: str = "", *, session: object = None
    ) -> Review:
        return self._decide(key, version, "denied", by, _text(reason, "reason") or None, session)

    def revise(
        self, key: str, version: int, by: str, feedback: str, *, session: object = None
    ) -> Review:
        """Sends a plan back, for the planner to write the next version."""
        if not _text(feedback, "feedback").strip():
            raise InvalidCall("Say in `feedback` what the next version should change.")
        return self._decide(key, version, "superseded", by, _text(feedback, "feedback"), session)

    def tokens(self, key: str, version: int, *, session: object = None) -> ReviewTokens:
        """Fresh secrets that decide this version alone. Only their hashes are stored."""
        executor = self._database.on(session)
        review = _existing(executor, key, version)
        if review.state != "open" or review.is_overdue:
            raise _stale(review)
        # Hexadecimal, so that none starts with a dash or breaks in a URL or a chat.
        tokens = ReviewTokens(approve=secrets.token_hex(16), deny=secrets.token_hex(16))
        reviews.add_tokens(executor, key, version, _digest(tokens.approve), _digest(tokens.deny))
        return tokens

    def decide(self, token: str, by: str, *, session: object = None) -> Review:
        executor = self._database.on(session)
        found = reviews.find_token(executor, _digest(token)) if isinstance(token, str) else None
        if found is None:
            raise NotFound("This token belongs to no review. Ask for a fresh one.")
        return self._decide(*found, by, None, session)

    def _decide(
        self, key: str, version: int, state: str, by: str, reason: str | None, session: object
    ) -> Review:
        by = person(by)
        with self._database.on(session).atomic() as transaction:
            subjects = self._kinds[_existing(transaction, key, version).kind]
            if state == "superseded" and not subjects.can_be_revised:
                raise InvalidCall(
                    f"{key!r} is a call, which has no next version. Approve or deny it."
                )
            subjects.lock(transaction, key)
            review = _existing(transaction, key, version)
            if review.state == state and (state != "superseded" or review.reason == reason):
                return _snapshot(review)
            decided = (
                None
                if review.is_overdue
                else reviews.close(transaction, key, version, state, by, reason)
            )
            if decided is None:
                raise _stale(review)
            subjects.decided(transaction, decided)
            return _snapshot(decided)


def expire_overdue(database: Database, kinds: Mapping[str, Subjects]) -> bool:
    """True if more may be overdue."""
    overdue = reviews.overdue(database, _EXPIRED_AT_ONCE)
    for seen in overdue:
        with database.atomic() as transaction:
            kinds[seen.kind].lock(transaction, seen.key)
            if _existing(transaction, seen.key, seen.version).is_overdue and (
                expired := reviews.close(
                    transaction, seen.key, seen.version, "expired", None, "Nobody decided in time."
                )
            ):
                kinds[seen.kind].decided(transaction, expired)
    return len(overdue) == _EXPIRED_AT_ONCE


def subject_of(review: ReviewRecord) -> str:
    """As it is shown. A call that the first release wrote down may still hold named secrets."""
    return masked_repr(review.subject) if review.kind == "operation" else review.subject


def _existing(executor: Executor, key: str, version: object) -> ReviewRecord:
    stored_key(key)
    is_number = type(version) is int and 0 < version < 2**31
    review = reviews.read(executor, key, cast("int", version)) if is_number else None
    if review is None:
        raise NotFound(f"{key!r} has no review with the version {version!r}.")
    return review


def _stale(review: ReviewRecord) -> StaleDecision:
    return StaleDecision(
        f"Version {review.version} of {review.key!r} is {_state(review)} already, so nothing was "
        "changed. Look at the latest review."
    )


def _state(review: ReviewRecord) -> ReviewState:
    return "expired" if review.is_overdue else cast("ReviewState", review.state)


def _snapshot(review: ReviewRecord) -> Review:
    return Review(
        key=review.key,
        version=review.version,
        kind=cast("ReviewKind", review.kind),
        state=_state(review),
        subject=subject_of(review),
        opened_at=review.opened_at,
        expires_at=review.expires_at,
        decided_at=review.decided_at,
        decided_by=review.decided_by,
        reason=review.reason,
    )


def _text(value: object, name: str) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_REASON:
        raise InvalidCall(f"`{name}` must be text of at most {_LONGEST_REASON} characters.")
    return storable(redact_prose(value))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
