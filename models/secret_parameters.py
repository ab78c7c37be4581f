"""Each layout of secret parameters that a worker has seen for a task. None is ever taken back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlalchemy import Column, Table, Text

from .postgres.metadata import metadata
from .postgres.statement import Executor, Statement

secret_parameters = Table(
    "secret_parameters",
    metadata,
    Column("task", Text, primary_key=True),
    Column("layout", Text, primary_key=True),
)

# In order, so that workers which start together cannot deadlock.
_ADD = Statement("""
    INSERT INTO {schema}.secret_parameters
    SELECT * FROM unnest(%(tasks)s::text[], %(layouts)s::text[]) ORDER BY 1
    ON CONFLICT DO NOTHING
""")
_OF_TASKS = Statement("""
    SELECT task, layout FROM {schema}.secret_parameters WHERE task = ANY(%(tasks)s::text[])
""")


def add(executor: Executor, layouts: Mapping[str, str]) -> None:
    executor.run(_ADD, tasks=list(layouts), layouts=list(layouts.values()))


def of_tasks(executor: Executor, tasks: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for task, layout in executor.run(_OF_TASKS, tasks=list(tasks)):
        found[task].append(layout)
    return dict(found)
