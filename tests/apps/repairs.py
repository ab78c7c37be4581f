"""An app with no code of its own: its pipelines are in the sandbox's onceproof.toml."""

from celery import Celery

from onceproof import Onceproof

app = Celery("repairs")
once = Onceproof(app)
