"""For an application's own tests: the real guard, in a schema of its own, with no worker."""

from onceproof.tasks.testing.crashes import assert_crash_safe
from onceproof.tasks.testing.isolation import Isolation, drain, isolated

__all__ = ["Isolation", "assert_crash_safe", "drain", "isolated"]
