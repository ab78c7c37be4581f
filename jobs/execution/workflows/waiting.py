"""`op.sleep()` and `op.wait_for()`. Each is recorded when it is first reached, with its end."""

from datetime import datetime
from functools import partial
from typing import Any

from ....models import waits
from ....models.waits import Kind, Wait
from ...base.codec import OMITTED
from ...errors import InvalidCall
from ...operations.endings import Suspension
from ..attempt import Attempts
from ..receipt import Claim
from .gate import Gate
from .options import end_of


class Waiting:
    def __init__(self, attempts: Attempts, gate: Gate, parent: Claim, is_eager: bool) -> None:
        self._attempts = attempts
        self._gate = gate
        self._parent = parent
        self._is_eager = is_eager

    def sleep(self, name: str, duration: object, recorded: Wait | None) -> None:
        if recorded and recorded.is_over:
            return
        # One that has begun keeps its end, so `deadline - now` may turn negative on a replay.
        end = None if recorded else end_of(f"The sleep {name!r}", duration)
        wait = self._reach(Kind.SLEEP, name, 0.0 if self._is_eager else end)
        if not (wait.is_over or self._is_eager):
            why = f"the end of the sleep {name!r}"
            self._gate.suspend(Suspension(why, wait.wakes_at, is_wait=True))

    def wait_for(self, name: str, timeout: object, wait: Wait | None) -> Any:
        if not (wait and wait.is_over):
            is_fixed = timeout is None or (wait and wait.begun_at)
            end = None if is_fixed else end_of(f"The time-out of the wait {name!r}", timeout)
            wait = self._reach(Kind.SIGNAL, name, end)
        if not wait.is_over:
            why = f"the signal {name!r}"
            self._gate.suspend(Suspension(why, wait.wakes_at, (name,), is_wait=True))
        if wait.ran_out:
            raise TimeoutError(f"The signal {name!r} did not reach {self._parent.key!r} in time.")
        data = self._attempts.receipts.unpack(wait.data_type, wait.data)
        if isinstance(data, dict) and data.keys() == {OMITTED}:
            raise InvalidCall(f"The signal {name!r} has come, but {data[OMITTED]}.")
        return data

    def _reach(self, kind: Kind, name: str, end: float | datetime | None) -> Wait:
        parent, database = self._parent, self._attempts.database
        reach = partial(waits.reach, database, parent.key, parent.token, kind, name, end)
        while (wait := self._gate.begin(reach)) is None:
            self._gate.explain_refusal()
        return wait
