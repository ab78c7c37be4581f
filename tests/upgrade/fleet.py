"""An installation in the middle of its upgrade: a worker and a sender of each release."""

from support.waiting import PATIENCE
from upgrade.calls import call
from upgrade.releases import APP, CURRENT

SIDES = ("release", "current")
OTHER = {"release": "current", "current": "release"}


class Fleet:
    """Both workers consume the default queue. Each also has one of its own, named for its side."""

    def __init__(self, site, release):
        self._site = site
        self._code = {"release": release, "current": CURRENT}
        self._workers = {}
        old = release.sender(site)
        old.once.migrate()
        self.ready("release")
        self._use(old)
        with site.ledger.hold("across the migration") as gate:
            self.across_the_migration = old.once.enqueue(call("mail", "across the migration")).key
            gate.wait_for_arrival()
            CURRENT.migrate(site)
        self.senders = {"release": old, "current": site.load(APP, migrate=False)}
        self.once = self.senders["current"].once

    def _use(self, sender):
        """So that the release's connections hold statements prepared on the old tables."""
        calls = [call(task, f"before-{n}") for n in range(20) for task in ("mail", "credit")]
        for operation in [sender.once.enqueue(each) for each in calls]:
            assert sender.once.operations.wait(operation.key, PATIENCE).state == "succeeded"

    def ready(self, *sides):
        """Returns their workers, after replacing any that a test has killed."""
        for side in sides:
            if side not in self._workers or not self._workers[side].running:
                self._workers[side] = self.start(side, "celery", side, concurrency=3)
        return [self._workers[side].wait_ready() for side in sides]

    def start(self, side, *queues, **options):
        return self._code[side].worker(self._site, *queues, **options)
