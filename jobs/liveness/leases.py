"""Leases in Redis. Each names its attempt, and only that attempt can renew or release it."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import redis

from ...config.per_process import PerProcess
from ..base.text import describe
from ..errors import Unavailable

Lease = tuple[str, str]  # a key, and the token of the attempt that holds it
_SHARED = "+"
_WITNESS_LASTS = 7 * 86_400

# KEYS are leases, ARGV[1] is the time to live in milliseconds, and ARGV[2] has their tokens.
# The answer has a digit for each: the client's cost goes by the number of words, both ways.
_FOR_EACH = """
local answers = {}
for token in string.gmatch(ARGV[2], '[^ ]+') do
    local lease = KEYS[#answers + 1]
    local holder = redis.call('GET', lease)
    answers[#answers + 1] = (%s) and '1' or '0'
end
return table.concat(answers)
"""
_HOLD = (
    _FOR_EACH % "(holder == token or not holder) and redis.call('SET', lease, token, 'PX', ARGV[1])"
)
_EXTEND = _FOR_EACH % "holder == token and redis.call('PEXPIRE', lease, ARGV[1])"
_RELEASE = _FOR_EACH % (
    "holder and (holder == token or string.match(holder, '^[^.]*') == token)"
    " and redis.call('DEL', lease)"
)


def new_token() -> str:
    return os.urandom(12).hex()


def own_token(request: str) -> str:
    """For one pass through the guard.

    The pool may hand a request to a second process, which must not take the first one's claim for
    its own. The worker's main process knows only the request's token, and that speaks for both.
    """
    return f"{request}.{os.urandom(6).hex()}"


def shared_token(request: str) -> str:
    """For a pass that claims several at once."""
    return own_token(request) + _SHARED


def is_shared(token: str) -> bool:
    return token.endswith(_SHARED)


def request_token(token: str) -> str:
    return token.partition(".")[0]


class Leases:
    def __init__(
        self,
        connect: Callable[[], redis.Redis],
        prefix: str,
        ttl: float,
        namespace: Callable[[], int],
    ) -> None:
        self.ttl = ttl
        self._client = PerProcess(connect)
        self._kept: PerProcess[deque[Any]] = PerProcess(deque)
        self._prefix = prefix
        self._namespace = namespace
        # Where a worker of 0.1.0 keeps its leases, and looks for ours before it gives one up.
        self._common = f"{prefix}:lease:"
        self._milliseconds = max(1, round(ttl * 1000))

    @property
    def _own(self) -> str:
        return f"{self._prefix}:{self._namespace()}:lease:"

    def acquire(self, key: str, token: str) -> bool:
        command = "SET", self._own + key, token, "NX", "PX", self._milliseconds
        # The ordinary way connects again, and explains what is wrong.
        try:
            return bool(self._ask_quickly(command))
        except (redis.RedisError, OSError):
            return self.hold([(key, token)])[0]

    def hold(self, leases: Sequence[Lease]) -> list[bool]:
        """Writes each lease unless somebody else has it."""
        return self._for_each(_HOLD, leases, self._own)

    def renew(self, leases: Sequence[Lease]) -> None:
        """Also writes those again that Redis has lost."""
        self._for_each(_HOLD, leases, self._own, self._common)

    def extend(self, leases: Sequence[Lease]) -> None:
        """Renews those that are still there."""
        extended = self._for_each(_EXTEND, leases, self._own)
        self._for_each(_HOLD, list(compress(leases, extended)), self._common)

    def release(self, leases: Sequence[Lease]) -> None:
        """A request's token releases those of each pass that it has had."""
        self._for_each(_RELEASE, leases, self._own, self._common)

    def are_held(self, leases: Sequence[Lease]) -> list[bool]:
        own = self._own
        holders = self._ask("MGET", *(p + key for key, _ in leases for p in (own, self._common)))
        return [
            not {token, token.encode()}.isdisjoint(holders[2 * n : 2 * n + 2])
            for n, (_, token) in enumerate(leases)
        ]

    def remember(self, installation: str, witness: str) -> None:
        self._ask("SET", self._witness(installation), witness, "EX", _WITNESS_LASTS)

    def recall(self, installation: str) -> str | bytes | None:
        witness: str | bytes | None = self._ask("GET", self._witness(installation))
        return witness

    def forget(self, installation: str) -> None:
        self._ask("DEL", self._witness(installation))

    def _witness(self, installation: str) -> str:
        return f"{self._prefix}:{self._namespace()}:witness:{installation}"

    def close(self) -> None:
        for connection in self._kept.forget() or ():
            connection.disconnect()
        if client := self._client.forget():
            client.connection_pool.disconnect()

    def _for_each(self, script: str, leases: Sequence[Lease], *prefixes: str) -> list[bool]:
        if not leases:
            return []
        names = [prefix + key for prefix in prefixes for key, _ in leases]
        tokens = " ".join([token for _, token in leases] * len(prefixes))
        answers = self._ask("EVAL", script, len(names), *names, self._milliseconds, tokens)
        return [answer in ("1", ord("1")) for answer in answers]  # text or bytes, as the URL asks

    def _ask_quickly(self, command: tuple[Any, ...]) -> Any:
        """Keeps its connections, because the client's pool costs as much as the command."""
        kept = self._kept.get()
        try:
            connection = kept.pop()
        except IndexError:
            connection = self._client.get().connection_pool.make_connection()
        try:
            connection.send_command(*command)
            answer = connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        finally:
            kept.append(connection)
        return answer

    def _ask(self, *command: Any) -> Any:
        try:
            return self._client.get().execute_command(*command)  # type: ignore[no-untyped-call]
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ConnectionError | redis.TimeoutError):
                # The next call connects anew, perhaps to the next server of a failover list.
                self._client.forget()
                self._kept.forget()
            raise Unavailable(
                f"Redis cannot keep leases ({describe(error)}). "
                "Check the server, or correct the lease_url setting."
            ) from None
