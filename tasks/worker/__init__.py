"""Running: what a Celery worker does with a guarded message, in its main process and its pool."""
