"""The storm's durations, in seconds."""

from typing import NamedTuple

from onceproof.config.settings import Settings
from onceproof.jobs.definitions.policy import DEFAULT_SETTLE_TIME


class Timing(NamedTuple):
    lease_ttl: float
    settle_time: float

    @property
    def longest_pause(self):
        """Enough for a worker to be given up, which takes two lease_ttl; short of settle_time."""
        return 3 * self.lease_ttl

    def env(self):
        """The defaults are left unsaid, so that the app really runs on them."""
        values = (None, None) if self == DEFAULTS else self
        return dict(zip(("ONCEPROOF_LEASE_TTL", "STORM_SETTLE_TIME"), values, strict=True))


QUICK = Timing(lease_ttl=2, settle_time=12)
DEFAULTS = Timing(Settings.model_fields["lease_ttl"].default, DEFAULT_SETTLE_TIME)
