"""`onceproof groups`."""

import click

from ..arguments import options
from ..output import group_report, paging, screen, shapes
from ..target import current_target


@click.group()
def groups() -> None:
    """See how far groups of operations have come.

    The commands of `ops` take --group, to list, retry, settle or cancel a group's members.

    \b
    onceproof -A shop groups list --unfinished
    onceproof -A shop groups show invoices:2030-01
    """


@groups.command("list")
@click.option(
    "--unfinished", is_flag=True, help="Only those with a member, or a `then`, still to come."
)
@options.limit
@options.after
@options.json_flag
def list_(unfinished: bool, limit: int, after: str | None, as_json: bool) -> None:
    """List groups, newest first.

    \b
    onceproof -A shop groups list
    onceproof -A shop groups list --unfinished --json
    """
    overview = current_target().runtime.overview
    found, rest = paging.read_pages(
        lambda size, mark: overview.groups(size, mark, unfinished=unfinished),
        lambda each: each.key,
        limit,
        after,
    )
    if as_json:
        screen.as_json([shapes.group(each) for each in found])
    elif found:
        group_report.table(found)
    else:
        screen.hint("No group matches.")
    paging.tell_rest(rest)


@groups.command()
@click.argument("key")
@options.json_flag
def show(key: str, as_json: bool) -> None:
    """Show one group's counts, and which of its members need a person.

    \b
    onceproof -A shop groups show invoices:2030-01
    """
    target = current_target()
    group = target.runtime.overview.group(key)
    if as_json:
        screen.as_json(shapes.group(group))
    else:
        group_report.tell(target, group)
