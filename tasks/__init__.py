"""All that faces Celery."""
