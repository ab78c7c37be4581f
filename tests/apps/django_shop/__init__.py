"""A Django project, laid out as Celery's guide has it."""

import os
import sys
from unittest import mock

if os.environ.get("DJANGO_DRIVER") == "psycopg2":
    # Django takes psycopg 3 whenever it can import it.
    with mock.patch.dict(sys.modules, psycopg=None):
        import django.db.backends.postgresql.base  # noqa: F401

        loaded = {name: module for name, module in sys.modules.items() if module}
    sys.modules.update(loaded)

from .celery import app, once

__all__ = ["app", "once"]
