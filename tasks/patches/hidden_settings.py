"""Keeps the passwords in our URLs out of `celery inspect conf`, `celery report` and Flower."""

import re

from celery.app import utils

from . import required

# Celery hides a setting by its name alone, and of ours it knows only the database's.
_OURS = "ONCEPROOF_.*URL"


def hide_urls() -> None:
    required.check("celery.app.utils:HIDDEN_SETTINGS")
    known = utils.HIDDEN_SETTINGS
    if _OURS not in known.pattern:
        utils.HIDDEN_SETTINGS = re.compile(f"{known.pattern}|{_OURS}", known.flags)
