"""The storm's durations, in seconds."""

from typing import NamedTuple

from onceproof.config.settings import Settings
from onceproof.jobs.definitions.policy import DEFAULT_SETTLE_TIME

_DEFAULT_LEASE_TTL = Settings.model_fields["lease_ttl"].default


class Timing(NamedTuple):
    lease_ttl: float
    settle_time: float
    pace: float  # the unit of lasting faults and long jobs. At lease_ttl, they outlast a lease

    @property
    def longest_pause(self):
        """Enough for a worker to be given up, which takes two lease_ttl; short of settle_time."""
        return 3 * self.pace

    def env(self):
        """The defaults are left unsaid, so that the app really runs on them."""
        return {
            "ONCEPROOF_LEASE_TTL": _unless(_DEFAULT_LEASE_TTL, self.lease_ttl),
            "STORM_SETTLE_TIME": _unless(DEFAULT_SETTLE_TIME, self.settle_time),
        }


def _unless(default, value):
    return None if value == default else value


QUICK = Timing(lease_ttl=2, settle_time=12, pace=2)
DEFAULTS = Timing(_DEFAULT_LEASE_TTL, DEFAULT_SETTLE_TIME, pace=_DEFAULT_LEASE_TTL)
