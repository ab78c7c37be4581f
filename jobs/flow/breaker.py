"""Holds a task whose attempts keep ending ambiguously, so an outage makes few outcomes unknown."""

import logging
from contextlib import suppress

from ...models.flow import gates
from ...models.flow.gates import Gate
from ...models.postgres.statement import Executor
from ..definitions.policy import Policy
from ..errors import Unavailable
from ..operations.endings import Ending, Failure, is_ambiguous

logger = logging.getLogger("onceproof")

_FIRST_PROBE_AFTER = 1.0
_LONGEST_BETWEEN_PROBES = 60.0
# Tripping again within this time tells of a run of bad jobs, more than of an outage.
RELAPSE_WITHIN = 60.0


def counts(policy: Policy, failure: Failure) -> bool:
    """A bare `self.retry()` is how a task polls, and says nothing of its provider."""
    is_polling = failure.ending is Ending.RETRY and failure.error is None
    return is_ambiguous(policy, failure.ending) and not is_polling


def note_failure(executor: Executor, task: str, policy: Policy) -> None:
    if policy.breaker is None:
        return
    with suppress(Unavailable):  # the next one is counted
        gate = gates.count_failure(executor, task)
        if gate.tripped_at is not None or gate.failures < policy.breaker:
            return
        is_relapse = was_released_lately(gate)
        if gates.trip(executor, gate, policy.breaker, _FIRST_PROBE_AFTER, is_relapse=is_relapse):
            logger.error(
                "%s is held, after %d ambiguous endings in a row. One operation is tried now and "
                "then, and a success lets the others go.",
                task,
                gate.failures,
            )


def note_answer(executor: Executor, task: str) -> None:
    """The provider has applied a call, or has clearly refused one."""
    with suppress(Unavailable):  # the next one is noted
        if gates.reset(executor, task, RELAPSE_WITHIN):
            logger.warning("%s works again, and is no longer held.", task)


def take_probe(executor: Executor, gate: Gate) -> bool:
    if gate.probe_at is None or gate.probe_at > gate.now:
        return False
    next_in = min(_FIRST_PROBE_AFTER * 2 ** min(gate.probes + 1, 20), _LONGEST_BETWEEN_PROBES)
    return gates.take_probe(executor, gate, next_in)


def was_released_lately(gate: Gate) -> bool:
    since = gate.released_at
    return since is not None and (gate.now - since).total_seconds() < RELAPSE_WITHIN
