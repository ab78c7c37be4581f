"""Which operations a command is about: by keys, by a file of keys, or by filters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime

import click

from ....jobs.admin.key_lists import light, named_in
from ....jobs.base.phrases import either
from ....jobs.snapshots import Operation
from ....models.admin.search import Criteria
from ....models.states import State
from ..output.failures import BadUsage
from ..target import Target
from . import options
from .naming import operation_named, task_named

filters = options.together(
    click.option(
        "--state", type=click.Choice(list(map(str, State))), metavar="STATE", help=", ".join(State)
    ),
    click.option("--task", metavar="NAME", help="The task's name, or the end of it."),
    click.option("--prefix", metavar="TEXT", help="The key begins with this."),
    click.option("--error", metavar="TEXT", help="The error holds this, in any case."),
    click.option("--error-type", metavar="NAME", help="The error's type is exactly this."),
    click.option("--group", metavar="KEY", help="A member of this group."),
    options.since,
    click.option("--until", type=options.moment, metavar="WHEN", help="Created before then."),
)
in_bulk = options.together(
    filters,
    click.option("--all", "everything", is_flag=True, help="All that this command applies to."),
    click.option(
        "--keys-from",
        metavar="FILE",
        help="Keys or provider keys, one on each line; - is standard input.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Filters:
    state: str | None
    task: str | None
    prefix: str | None
    error: str | None
    error_type: str | None
    group: str | None
    since: datetime | None
    until: datetime | None

    def __post_init__(self) -> None:
        # An unset variable in a script must not widen a change to everything.
        for name in ("task", "prefix", "error", "error_type", "group"):
            if getattr(self, name) == "":
                raise BadUsage(
                    f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out."
                )

    @property
    def are_given(self) -> bool:
        return any(getattr(self, each.name) is not None for each in fields(Filters))

    def criteria(self, target: Target) -> Criteria:
        return Criteria(
            state=State(self.state) if self.state else None,
            task=self.task and task_named(target, self.task),
            prefix=self.prefix,
            error=self.error,
            error_type=self.error_type,
            group=self.group,
            since=self.since,
            until=self.until,
        )


@dataclass(frozen=True, kw_only=True)
class Selection(Filters):
    keys: Sequence[str]
    keys_from: str | None
    everything: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        ways = [bool(self.keys), self.keys_from is not None, self.everything or self.are_given]
        if not any(ways):
            raise BadUsage("Say which: a KEY, --keys-from, a filter such as --task, or --all.")
        if sum(ways) > 1:
            raise BadUsage("Give keys, --keys-from or filters: only one of the three.")

    @property
    def is_bulk(self) -> bool:
        return len(self.keys) != 1

    @property
    def is_by_name(self) -> bool:
        return bool(self.keys) or self.keys_from is not None

    def find(
        self,
        target: Target,
        states: Sequence[State],
        of_workflows: Sequence[State],
        *,
        with_steps: bool,
    ) -> list[Operation]:
        """Named ones in any state; filtered ones in those states, oldest first."""
        if self.keys_from is not None:
            text, runtime = options.read_text(self.keys_from), target.runtime
            return named_in(text, runtime.operations, runtime.overview)
        if self.keys:
            return list({each.key: each for each in _named(target, self.keys)}.values())
        if self.state is not None and self.state not in (*states, *of_workflows):
            raise BadUsage(f"This applies to {either(states)}, and not to {self.state}.")
        criteria = replace(self.criteria(target), with_steps=with_steps)
        found = [
            light(each)
            for state in ([State(self.state)] if self.state else [*states, *of_workflows])
            for each in target.runtime.overview.find_all(
                replace(criteria, state=state, only_workflows=state not in states)
            )
        ]
        found = list({each.key: each for each in found}.values())
        return sorted(found, key=lambda each: (each.created_at, each.key))


def _named(target: Target, names: Sequence[str]) -> Iterator[Operation]:
    return (light(operation_named(target, name)) for name in names)
