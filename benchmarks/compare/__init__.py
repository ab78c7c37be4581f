"""Onceproof beside bare Celery, Procrastinate and DBOS, on the same servers in one run."""
