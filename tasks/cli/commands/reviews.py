"""`onceproof reviews`."""

import click

from ....jobs.admin.overview import REVIEW_STATES
from ....jobs.errors import NotFound
from ....jobs.reviews import subject_of
from ....models.reviews import ReviewRecord
from ..arguments import options
from ..arguments.naming import review_named
from ..output import paging, screen, shapes
from ..target import Target, current_target

_VERSIONS = click.IntRange(1, 2**31 - 1)
_decision = options.together(
    click.argument("key"),
    click.option(
        "--version", type=_VERSIONS, required=True, metavar="N", help="The version that you read."
    ),
    options.by,
    options.json_flag,
)


@click.group()
def reviews() -> None:
    """Decide about calls and plans that wait for a person.

    A decision names the version that you read, and is refused if there is a newer one.

    \b
    onceproof -A shop reviews list
    onceproof -A shop reviews approve refund:7 --version 1
    """


@reviews.command("list")
@click.option(
    "--state",
    type=click.Choice([*REVIEW_STATES, "all"]),
    default="open",
    help="[default: open]",
)
@options.limit
@click.option("--after", metavar="KEY@VERSION", help="Go on after the last one of a page.")
@options.json_flag
def list_(state: str, limit: int, after: str | None, as_json: bool) -> None:
    """List open reviews, the longest waiting first.

    \b
    onceproof -A shop reviews list
    onceproof -A shop reviews list --state denied --json
    """
    overview = current_target().runtime.overview
    found, rest = paging.read_pages(
        lambda size, mark: overview.reviews(None if state == "all" else state, size, mark),
        lambda each: f"{each.key}@{each.version}",
        limit,
        after,
    )
    if as_json:
        screen.as_json(map(shapes.review, overview.reviews_in_full(found)))
    elif found:
        titles = _titles(current_target(), found)
        rows = [
            (it.key, it.version, _state(it), screen.ago(it.opened_at), _gist(it, titles))
            for it in found
        ]
        screen.table(rows, ("key", "version", "state", "opened", "subject"))
    else:
        screen.hint("No review matches.")
    paging.tell_rest(rest)


@reviews.command()
@click.argument("key")
@click.option("--version", type=_VERSIONS, metavar="N", help="[default: the latest]")
@options.json_flag
def show(key: str, version: int | None, as_json: bool) -> None:
    """Show all that an approval would cover.

    \b
    onceproof -A shop reviews show refund:7
    """
    target = current_target()
    history = target.runtime.overview.review_history(review_named(target, key))
    review = _version(history, version or history[-1].version)
    if as_json:
        screen.as_json(shapes.review(review))
        return
    tell(target, review)
    if others := [each for each in history if each is not review]:
        screen.heading("Other versions")
        screen.table(
            [(it.version, _state(it), it.decided_by, it.reason) for it in others], indent="  "
        )


@reviews.command()
@_decision
@click.option("--reason", default="", metavar="TEXT", help="A note, for the record.")
def approve(key: str, version: int, by: str, as_json: bool, reason: str) -> None:
    """Let it run, exactly as that version shows it.

    \b
    onceproof -A shop reviews approve refund:7 --version 1
    """
    target = current_target()
    target.runtime.reviews.approve(review_named(target, key), version, by, reason)
    _report(target, key, version, as_json)


@reviews.command()
@_decision
@click.option("--reason", default="", metavar="TEXT", help="Why, for the record.")
def deny(key: str, version: int, by: str, as_json: bool, reason: str) -> None:
    """End it for good, with nothing applied.

    \b
    onceproof -A shop reviews deny refund:7 --version 1 --reason "Refunded by hand"
    """
    target = current_target()
    target.runtime.reviews.deny(review_named(target, key), version, by, reason)
    _report(target, key, version, as_json)


@reviews.command()
@_decision
@click.option("--feedback", required=True, metavar="TEXT", help="What the next plan should change.")
def revise(key: str, version: int, by: str, as_json: bool, feedback: str) -> None:
    """Send a plan back, for the planner to write the next version.

    \b
    onceproof reviews revise fix:81 --version 1 --feedback "Leave the schema alone"
    """
    target = current_target()
    target.runtime.reviews.revise(review_named(target, key), version, by, feedback)
    _report(target, key, version, as_json)


def tell(target: Target, review: ReviewRecord) -> None:
    key = screen.styled(review.key, bold=True)
    screen.say(f"Version {review.version} of ", key, " is ", _state(review))
    is_open = review.state == "open" and not review.is_overdue
    screen.fields(
        [
            ("Todo", _titles(target, [review]).get(review.key)),
            ("Opened", screen.when(review.opened_at)),
            ("Expires", review.expires_at and screen.when(review.expires_at) if is_open else None),
            ("Decided", review.decided_at and screen.when(review.decided_at)),
            ("By", review.decided_by),
            ("Reason", review.reason),
        ]
    )
    is_plan = review.kind == "todo"
    screen.heading("Plan" if is_plan else "Call")
    # The bar keeps a plan's own lines from passing for ours.
    screen.block(subject_of(review), "  | ")
    choices = [
        ("Let it run", "approve", ""),
        *([("Ask for another plan", "revise", " --feedback '...'")] if is_plan else []),
        ("End it for good", "deny", " --reason '...'"),
    ]
    version = f"--version {review.version}"
    screen.commands(
        [
            (purpose, target.command("reviews", word, review.key, options=version + more))
            for purpose, word, more in (choices if is_open else [])
        ]
    )


def _report(target: Target, key: str, version: int, as_json: bool) -> None:
    review = _version(target.runtime.overview.review_history(key), version)
    if as_json:
        screen.as_json(shapes.review(review))
    else:
        screen.say(f"Version {version} of {key!r} is ", _state(review), ".")


def _version(history: list[ReviewRecord], version: int) -> ReviewRecord:
    for review in history:
        if review.version == version:
            return review
    last = history[-1]
    raise NotFound(f"{last.key!r} has no version {version}. The latest is {last.version}.")


def _titles(target: Target, found: list[ReviewRecord]) -> dict[str, str]:
    keys = [it.key for it in found if it.kind == "todo"]
    titles = target.runtime.pipelines.inspection.titles(keys) if keys else {}
    return {key: shapes.prose(title) for key, title in titles.items()}


def _gist(review: ReviewRecord, titles: dict[str, str]) -> str:
    title = f"{titles[review.key]}: " if review.kind == "todo" and review.key in titles else ""
    return " ".join((title + subject_of(review)).split())


def _state(review: ReviewRecord) -> screen.Styled:
    return screen.state("expired" if review.is_overdue else review.state)
