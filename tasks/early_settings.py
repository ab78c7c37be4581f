"""Checks the settings that are known when `Onceproof(app)` is made."""

import sys
from collections.abc import Mapping
from typing import Any

from celery import current_task

from ..config.errors import SetupError
from ..config.settings import load_settings


def check_settings(app: Any, keywords: Mapping[str, Any]) -> None:
    try:
        # Reading the configuration of an app that has not loaded it yet would load it too early.
        settings = load_settings(keywords, app.conf if app.configured else {})
        if settings.pipeline_file is not None:
            from ..config.pipeline_file import load_pipeline_file

            load_pipeline_file(settings.pipeline_file)
    except SetupError as error:
        if _is_celery_starting():  # it prints any other exception with all its frames
            raise SystemExit(f"Onceproof cannot start. {error}") from None
        raise


def _is_celery_starting() -> bool:
    click = sys.modules.get("click")
    context = click and click.get_current_context(silent=True)
    if not context or current_task:
        return False
    return bool(context.find_root().command.name == "celery" and context.command.name != "shell")
