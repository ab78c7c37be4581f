"""The app for a folder with an onceproof.toml and no Python. Variables name its servers."""

from celery import Celery

from .app import Onceproof

app = Celery("onceproof.standalone")
once = Onceproof(app)
