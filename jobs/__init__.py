"""The rules. This layer owns transactions and never imports Celery."""
