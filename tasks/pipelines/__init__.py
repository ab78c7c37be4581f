"""The Celery side of pipelines: a guarded task for each kind of step, and the canvas."""
