"""All that rests on private parts of Celery and Kombu. Nothing here knows Onceproof's rules."""
