"""The storm's durations, in seconds."""

LEASE_TTL = 2
# Long enough for a worker to be given up, which takes two lease_ttl, and well short of settle_time.
LONGEST_PAUSE = 6
SETTLE_TIME = 12
