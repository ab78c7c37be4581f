"""Flower has no interface for plug-ins, so a part that does not fit is left out."""

import logging
import sys

logger = logging.getLogger("onceproof")


def warn_of_misfit(part: str, error: Exception) -> None:
    logger.warning(
        "Flower runs without Onceproof's %s, which does not fit Flower %s (%s: %s). "
        "Upgrade Onceproof or go back to an earlier Flower; `celery onceproof` still works.",
        part,
        getattr(sys.modules.get("flower"), "__version__", "of this version"),
        type(error).__name__,
        error,
    )
