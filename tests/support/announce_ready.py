"""Imported by each test worker, to say when it is consuming whatever its log level."""

import os
from pathlib import Path

from celery.signals import worker_ready


@worker_ready.connect
def announce(**_):
    Path(os.environ["WORKER_READY_FILE"]).touch()
