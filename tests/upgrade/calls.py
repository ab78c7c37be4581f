"""Calls of the app's tasks, made without importing it, so that either release can send them."""

import enum
import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

from celery import Signature


class Channel(enum.Enum):
    MAIL = "mail"


class Size(enum.StrEnum):
    LARGE = "large"


def call(task, name, /, *args, **kwargs):
    """`name` is in the key, and is what the ledger counts the effect under."""
    return Signature(f"upgrade.app.{task}", (name, *args), kwargs)


def receipt(name):
    return {"for": name, "total": Decimal("12.50")}


# Keys whose text depends on how a value is spelled: a task, and what follows the name.
SPELLINGS = {
    "enum": ("by_value", Size.LARGE),
    "datetime": ("by_value", datetime(2026, 3, 1, 12, 30, tzinfo=timezone(timedelta(hours=2)))),
    "decimal": ("by_value", Decimal("1.50")),
    "uuid": ("by_value", UUID("0b9f6c1e-52a4-4d0c-9c57-3f1de0a7b6aa")),
    "float": ("by_value", 7.0),
    "default": ("by_default",),
    "enum-default": ("by_enum_default",),
}


def spelled(spelling, name):
    task, *values = SPELLINGS[spelling]
    return call(task, name, *values)


def respelled(spelling, name):
    """An equal call, of which the release would have made another key."""
    return {
        "datetime": call("by_value", name, SPELLINGS["datetime"][1].astimezone(UTC)),
        "decimal": call("by_value", name, Decimal("1.5")),
        "enum-default": call("by_enum_default", name, "mail"),
    }[spelling]


def enqueue_by_sql(sandbox, signature, key, queue=None):
    """Whether it made the operation."""
    statement = "SELECT {schema}.enqueue(task => %s, key => %s, args => %s::jsonb, queue => %s)"
    return sandbox.sql(statement, [signature.task, key, json.dumps(signature.args), queue])[0][0]
