"""Connections to Postgres, ours and callers', and the statements that run on them."""
