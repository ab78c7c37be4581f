"""Variables and entries in Celery's configuration that look like settings of ours, and are not."""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from .errors import SetupError
from .settings import NAMES, Settings

logger = logging.getLogger("onceproof")

_SURELY_MEANT = 0.85
# Two of our own, and what Kubernetes and Docker set for a service whose name begins like ours.
_NO_SETTING = re.compile(r"report|traceback|(\w+_)?(service_(host|port\w*)|port(_\d+_\w+)?)")


def check_names(settings: Settings, celery_conf: Mapping[str, Any]) -> None:
    """Refuses a near miss of a setting that is then left to its default, and warns of the rest."""
    fields = Settings.model_fields
    given = {fields[name].alias or name for name in settings.model_fields_set}
    for found, name, spelling in _candidates(celery_conf):
        if name in given or _NO_SETTING.fullmatch(name):
            continue
        [nearest] = difflib.get_close_matches(name, NAMES, n=1, cutoff=0)
        right = spelling.format(name=nearest, NAME=nearest.upper())
        if found == right:  # it is empty
            continue
        complaint = f"Onceproof has no setting {found}. Did you mean {right}?"
        is_near = difflib.SequenceMatcher(None, name, nearest).ratio() >= _SURELY_MEANT
        if (is_near or sorted(name) == sorted(nearest)) and nearest not in given:
            raise SetupError(complaint)
        _warn_once(complaint)


def _candidates(celery_conf: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each as it is written, the name in it, and how one is written in that place."""
    for variable, value in os.environ.items():
        if value and variable.startswith("ONCEPROOF_"):
            yield variable, variable.lower().removeprefix("onceproof_"), "ONCEPROOF_{NAME}"
    prefix = getattr(celery_conf, "prefix", None) or ""  # Celery's `namespace`
    spelling = prefix + ("ONCEPROOF_{NAME}" if prefix.isupper() else "onceproof_{name}")
    for key in celery_conf:
        name = str(key).lower().removeprefix(prefix.lower())
        if name.startswith("onceproof_") and celery_conf.get(key) is not None:
            yield key, name.removeprefix("onceproof_"), spelling


@cache
def _warn_once(complaint: str) -> None:
    logger.warning("%s It is ignored.", complaint)
