import pytest

from onceproof.jobs.pipelines.evidence import Tree
from onceproof.jobs.pipelines.judge.probes import CONFIRMATIONS


@pytest.fixture
def few_confirmations(monkeypatch):
    """For tests that are not about luck."""
    monkeypatch.setitem(CONFIRMATIONS, Tree.HEAD, 1)
    monkeypatch.setitem(CONFIRMATIONS, Tree.CONTROL, 1)
