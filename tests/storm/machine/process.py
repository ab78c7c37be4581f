"""A process that runs real code, and can be stopped before any statement or Redis command."""

from greenlet import getcurrent, greenlet

_MOST_MOVES = 500


class Killed(BaseException):
    """Raised by every call that a killed process makes, so that its clean-up reaches nobody."""


class Process(greenlet):
    def __init__(self, name, work, started_at):
        super().__init__()
        self.name, self.started_at = name, started_at
        self.at = "start"
        self.letter = []  # the calls that it was delivered
        self.begun = 0  # of them, if they are a pack
        self.left = {}  # receipts that it has put off, each with what tells its caller
        self.token = name  # of its request
        self.in_body_of = None
        self.sleeps_until = 0.0
        self.loops = []  # what its background threads do
        self.frozen = self.was_frozen = self.killed = False
        self.mishap = None  # befalls its next statement or command
        self.detours = []  # for each of its next statements, whether the standby gets it
        self._work = work
        self._moves = 0

    @property
    def keys(self):
        return {call.key for call in self.letter}

    def run(self):
        try:
            self._work()
        except Killed:
            return

    def run_to(self, stop=None):
        """Makes `stop` moves, or goes to the point of that name, or else to its end."""
        self.frozen = False
        moves = 0
        while not self.dead:
            self.switch()
            moves += 1
            self._moves += 1
            assert self._moves < _MOST_MOVES, f"{self.name} spins at {self.at}"
            if stop in (moves, self.at):
                return

    def freeze(self):
        self.frozen = self.was_frozen = True

    def kill(self):
        self.killed = True
        self.run_to()


def current():
    """None in a background thread's pass, which is never interrupted."""
    process = getcurrent()
    return process if isinstance(process, Process) else None


def reach(point):
    if process := current():
        if not process.killed:
            process.at = point
            process.parent.switch()
        if process.killed:
            raise Killed


def take_detour():
    process = current()
    return bool(process and process.detours and process.detours.pop(0))


def take_mishap():
    mishap = None
    if process := current():
        mishap, process.mishap = process.mishap, None
    return mishap
