"""The settings. A keyword wins over Celery's configuration, and that over the environment."""

import difflib
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import SetupError
from .urls import as_conninfo, as_redis_url


def _schema_name(value: object) -> object:
    # The name is written into statements and names a NOTIFY channel.
    if not isinstance(value, str) or not re.fullmatch(r"(?!pg_)[A-Za-z_]\w{0,62}", value, re.ASCII):
        raise ValueError("must be 1 to 63 letters, digits or _, and not start with a digit or pg_")
    return value


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value.total_seconds() if isinstance(value, timedelta) else value


PostgresUrl = Annotated[str, BeforeValidator(as_conninfo)]
RedisUrl = Annotated[str, BeforeValidator(as_redis_url)]
Seconds = Annotated[float, BeforeValidator(_number), Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_number), Field(gt=0)]

_CENTURY = 100 * 365 * 86_400


class Settings(BaseModel):
    # Celery and Flower hide a setting by its name, so no URL may be nested or renamed lightly.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    database_url: PostgresUrl | None = Field(default=None, repr=False)
    listen_url: PostgresUrl | None = Field(default=None, repr=False)
    schema_name: Annotated[str, BeforeValidator(_schema_name)] = Field("onceproof", alias="schema")
    namespace: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    pool_size: Count = 10
    lease_url: RedisUrl | None = Field(default=None, repr=False)
    lease_ttl: Annotated[Seconds, Field(le=86_400)] = 15.0
    pipeline_file: Path | None = None
    workspace: Path | None = None
    prune_after: Annotated[Seconds, Field(le=_CENTURY)] | None = None
    flower_unauthenticated_changes: bool = False
    max_argument_bytes: Count = 2**20
    max_argument_depth: Annotated[Count, Field(le=200)] = 100
    max_result_bytes: Count = 2**20
    max_batch: Count = 10_000
    max_page: Count = 1_000
    max_report_bytes: Count = 100 * 2**20
    max_output_bytes: Count = 2**20


NAMES = tuple(field.alias or name for name, field in Settings.model_fields.items())
_UNSET = object()


def load_settings(keywords: Mapping[str, Any], celery_conf: Mapping[str, Any]) -> Settings:
    for name in keywords:
        if name not in NAMES:
            nearest = difflib.get_close_matches(name, NAMES, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has: {', '.join(NAMES)}."
            raise SetupError(f"Onceproof has no setting {name!r}. {hint}")
    values, sources = {}, {}
    for name in NAMES:
        variable = f"ONCEPROOF_{name.upper()}"
        for source, value in (
            (f"Onceproof({name}=...)", keywords.get(name, _UNSET)),
            (f"onceproof_{name} in Celery's configuration", _configured(celery_conf, name)),
            (f"the variable {variable}", os.environ.get(variable) or _UNSET),
        ):
            # `database_url=os.getenv(...)` leaves an optional setting to the next source.
            if value is not _UNSET and not (value is None and _is_optional(name)):
                values[name], sources[name] = value, source
                break
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        name = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise SetupError(f"The setting {name} {reason}. Correct {sources[name]}.") from None


def _configured(celery_conf: Mapping[str, Any], name: str) -> object:
    return celery_conf.get(f"onceproof_{name}", _UNSET)


def _is_optional(name: str) -> bool:
    field = Settings.model_fields.get(name)
    return field is not None and field.default is None
