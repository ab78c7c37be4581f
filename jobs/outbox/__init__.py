"""Messages that are recorded in Postgres before the broker sees them."""
