"""The catalogue of tables. Queries name no schema; the engine adds the configured one."""

from sqlalchemy import MetaData

PLACEHOLDER_SCHEMA = "onceproof_schema"

metadata = MetaData(schema=PLACEHOLDER_SCHEMA)
