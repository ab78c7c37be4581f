"""Alembic's environment for Onceproof's own schema."""
