"""Honest work ends done even if Postgres fails while it is being judged."""


def test_validator_outlasts_a_broken_connection(sandbox):
    exports = sandbox.load("apps.exports")
    postgres = sandbox.proxy(sandbox.database_url)
    sandbox.worker("apps.exports", env={"ONCEPROOF_DATABASE_URL": postgres.url})
    trap = postgres.swallow_request(f'INSERT INTO "{sandbox.schema}".verdicts'.encode())

    exports.once.todos.add("Export", pipeline="export", key="december")

    assert exports.once.todos.wait("december", timeout=60).state == "done"
    assert trap.sprung.is_set()
