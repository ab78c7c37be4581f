import pytest


class Provider:
    """Keeps what was applied. `fails` lists what the next calls of each name raise instead."""

    def __init__(self):
        self.applied, self.calls, self.fails = [], [], {}

    def __getattr__(self, name):
        def call(_step, *result):
            self.calls.append(name)
            if self.fails.get(name):
                raise self.fails[name].pop(0)
            self.applied.append((name, *result) if result else name)
            return f"{name}-id"

        return call


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def state(once):
    return lambda key: once.operations.get(key).state


@pytest.fixture
def settle(once):
    def settle(key, outcome, **result):
        return once.operations.resolve(once.operations.get(key), outcome, by="on-call", **result)

    return settle
