"""Onceproof makes Celery jobs trustworthy: effects happen once, and done means proven."""

from onceproof.jobs.errors import OnceproofError

__all__ = ["OnceproofError"]
