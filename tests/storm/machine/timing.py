"""The state machine's durations, in seconds of its own clock."""

LEASE_TTL = 12
RETRY_DELAY = 5
SLEEP = 13
TIME_OUT = 26
QUIET = 4  # of a debounced subject
THROTTLE = 20
RATE = 2, 30  # so many starts in so many seconds
SETTLE_TIME = 100
KEY_WINDOW = 150
# No design can fence a process that sleeps through settle_time and then calls the provider.
LONGEST_PAUSE = 90
