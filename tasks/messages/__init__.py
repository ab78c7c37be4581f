"""What a Celery message and its result look like, and where they go."""
