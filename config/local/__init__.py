"""A private Postgres and Redis on loopback, for the demo, `up` and the tests."""
