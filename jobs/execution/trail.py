"""Successes that Celery has been told of ahead of their commit, and what must wait for that."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...models.payload import Payload
from ..base.text import describe
from ..liveness.heartbeats import Heartbeats, Hold
from .receipt import Claim, Recorder, Returned, Written

logger = logging.getLogger("onceproof")

NOBODY_TO_WAKE: Written = False, None


class _Owed(NamedTuple):
    claim: Claim
    returned: Returned
    hold: Hold
    actions: list[Callable[[], object]]


class Trail:
    def __init__(self, recorder: Recorder, heartbeats: Heartbeats) -> None:
        self._recorder = recorder
        self._heartbeats = heartbeats
        self._owed: dict[str, _Owed] = {}

    def __bool__(self) -> bool:
        return bool(self._owed)

    def __contains__(self, key: str) -> bool:
        return key in self._owed

    def receipt_of(self, key: str) -> Payload | None:
        return self._owed[key].returned.receipt if key in self._owed else None

    def receipts(self) -> dict[str, Payload]:
        return {key: owed.returned.receipt for key, owed in self._owed.items()}

    def add(self, claim: Claim, returned: Returned, hold: Hold) -> None:
        """Its lease is renewed until it is settled."""
        self._owed[claim.key] = _Owed(claim, returned, hold, [])

    def after_receipt(self, key: str, action: Callable[[], object]) -> None:
        if owed := self._owed.get(key):
            owed.actions.append(action)
        else:
            action()

    def abandon(self) -> None:
        """What could not be settled is left to the sweeper."""
        while self._owed:
            self._heartbeats.let_go(self._owed.popitem()[1].hold)

    def settle(self, written: Mapping[str, Written]) -> None:
        """Those that are not known to be `written` go the way of a lone receipt."""
        for key, (claim, returned, hold, actions) in list(self._owed.items()):
            if stands := key in written:
                self._recorder.wake(claim, *written[key])
            else:
                outcome = self._recorder.succeed(claim._replace(write_and_go_on=None), returned)
                stands = isinstance(outcome, Returned)
            del self._owed[key]
            self._heartbeats.let_go(hold, has_succeeded=stands)
            try:
                for action in actions if stands else ():
                    action()
            except Exception as error:  # its message is still in the outbox
                logger.error("%r will be answered again: %s", key, describe(error))
