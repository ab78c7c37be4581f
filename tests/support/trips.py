"""Takes the workflows of `apps.trips` to where an operator finds them."""

from support.waiting import PATIENCE, eventually


class Trips:
    def __init__(self, sandbox):
        self.module = sandbox.load("apps.trips")
        self.once, self.ledger, self._sandbox = self.module.once, sandbox.ledger, sandbox

    def waiting(self, trip, **options):
        self.module.book.delay(trip, **options)
        return self.waits(
            f"trip:{trip}",
            "the signal 'reminded'" if options.get("timeout") else "the signal 'paid'",
        )

    def waits(self, key, reason):
        query = """SELECT 1 FROM {schema}.operations o JOIN {schema}.outbox m USING (key)
            WHERE key = %s AND waits_for = %s AND due_at > now()
                AND m.state = 'due' AND m.since > now()"""
        eventually(lambda: self._sandbox.sql(query, [key, reason]), f"{key} to wait for {reason}")
        return key

    def with_failed_undo(self, trip):
        key = self.waiting(trip)
        self.ledger.record(f"break {key}#hotel#undo")
        self.once.operations.signal(key, "paid", "declined")
        assert self.ending(key) == "outcome_unknown"
        return key

    def with_changed_code(self, trip):
        """It is failed, with its steps standing."""
        key = self.waiting(trip)
        self.ledger.record(f"break {key} code")
        self.once.operations.signal(key, "paid")
        assert self.ending(key) == "failed"
        return key

    def stuck_undoing(self, trip):
        key = self.with_changed_code(trip)
        self.once.operations.cancel(key)
        assert self.ending(key) == "outcome_unknown"
        return key

    def ending(self, key):
        return self.once.operations.wait(key, PATIENCE).state

    def undone(self, key):
        names = [entry["name"] for entry in self.ledger.entries()]
        return [
            it.split("#")[1] for it in names if it.startswith(f"{key}#") and it.endswith("#undo")
        ]

    def answers(self, key):
        return [entry["answer"] for entry in self.ledger.wait_for(f"{key} got")]
