"""An annotation may name what only a type checker imports. From Python 3.14 it needs no quotes."""

import runpy
import sys

from onceproof.testing import drain, isolated

SHOP = """
from celery import Celery
from onceproof import Applied, Onceproof

once = Onceproof(Celery("shop", broker="memory://", set_as_current=False))

def key(order: OrderId):
    return f"charge:{order}"

def find(order: OrderId) -> Finding:
    return Applied("found")

@once.task(name="charge", key=key, reconcile=find, shared=False)
def charge(order: OrderId, password: Secret, currency: Currency = "EUR") -> Receipt:
    raise TimeoutError(f"no answer to {password}")

def write(assignment: Assignment) -> Work: ...
def check(assignment: Assignment, work: list[Work]) -> list[Check]: ...

once.pipeline("export", workers=[write], verifier=check)
"""


def test_a_name_that_is_not_imported_stops_nothing(tmp_path, postgres_server, redis_server):
    lazily = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (path := tmp_path / "shop.py").write_text(lazily + SHOP)
    shop = runpy.run_path(str(path))
    with isolated(shop["once"], database_url=postgres_server.url, lease_url=redis_server.url):
        shop["charge"].delay(7, "hunter22")
        drain()
        assert shop["once"].operations.get("charge:7").result == "found"
        errors = [event.data.get("error") for event in shop["once"].events.list(key="charge:7")]
    assert "TimeoutError: no answer to [redacted]" in errors
