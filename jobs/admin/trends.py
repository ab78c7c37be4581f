"""Whether all is well: each task's throughput, failures, waiting time and duration."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ...models.admin import summaries
from ...models.admin.summaries import Period
from ...models.postgres.statement import Executor
from ..base.phrases import duration, span
from ..errors import InvalidCall

WINDOWS = {"hour": summaries.HOUR, "day": summaries.DAY}
_USUAL_LAG = 60.0


@dataclass(frozen=True, kw_only=True)
class Point:
    """One period. Times are in seconds, and None if nothing was measured in it."""

    at: datetime
    succeeded: int
    failed: int  # with aborted workflows
    unknown: int
    retried: int  # attempts that ended with an error, and were to be tried again
    wait: float | None  # the mean, from being due to the first attempt
    longest_wait: float | None
    duration: float | None  # the mean of attempts
    longest_duration: float | None

    @property
    def failures(self) -> int:
        return self.failed + self.unknown + self.retried


class Chart(NamedTuple):
    title: str
    values: list[float | None]  # the oldest first
    summary: str


@dataclass(frozen=True, kw_only=True)
class Trend:
    task: str
    points: list[Point]  # one for every period, the oldest first. The last is still going on
    total: Point

    @property
    def charts(self) -> list[Chart]:
        def chart(title: str, value: Callable[[Point], float | None], summary: str) -> Chart:
            return Chart(title, [value(point) for point in self.points], summary)

        it = self.total
        kinds = {"failed": it.failed, "unknown": it.unknown, "retried": it.retried}
        failures = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number)
        return [
            chart("Throughput", lambda p: p.succeeded, f"{it.succeeded:,} succeeded"),
            chart("Failures", lambda p: p.failures, failures or "none"),
            chart("Waiting time", lambda p: p.wait, _times(it.wait, it.longest_wait)),
            chart("Duration", lambda p: p.duration, _times(it.duration, it.longest_duration)),
        ]


@dataclass(frozen=True, kw_only=True)
class Trends:
    window: str
    period: int  # seconds
    tasks: list[Trend]  # those that did anything in the window, by name
    behind: float  # the age of the first event that has not been counted

    @property
    def caveat(self) -> str | None:
        if self.behind < _USUAL_LAG:
            return None
        return f"The last {span(self.behind)} are not counted yet. A running worker does that."


def read(executor: Executor, window: str, task: str | None) -> Trends:
    if window not in WINDOWS:
        raise InvalidCall(f"{window!r} is not a window. They are: {', '.join(WINDOWS)}.")
    seconds, count = WINDOWS[window]
    now, first_unread = summaries.times(executor)
    latest = datetime.fromtimestamp(now.timestamp() // seconds * seconds, UTC)
    starts = [latest - timedelta(seconds=seconds * back) for back in reversed(range(count))]
    found: dict[str, dict[datetime, list[Period]]] = defaultdict(dict)
    for period in summaries.periods(executor, seconds, starts[0], task):
        found[period.task][period.began_at.astimezone(UTC)] = [period]
    tasks = [
        Trend(
            task=name,
            points=[_point(at, periods.get(at, ())) for at in starts],
            total=_point(starts[0], [it for at in starts for it in periods.get(at, ())]),
        )
        for name, periods in sorted(found.items())
    ]
    behind = max(0.0, (now - (first_unread or now)).total_seconds())
    return Trends(window=window, period=seconds, tasks=tasks, behind=behind)


def _point(at: datetime, periods: Sequence[Period]) -> Point:
    waits, runs = sum(it.waits for it in periods), sum(it.runs for it in periods)
    return Point(
        at=at,
        succeeded=sum(it.succeeded for it in periods),
        failed=sum(it.failed for it in periods),
        unknown=sum(it.unknown for it in periods),
        retried=sum(it.retried for it in periods),
        wait=sum(it.waited for it in periods) / waits if waits else None,
        longest_wait=max(it.longest_wait or 0.0 for it in periods) if waits else None,
        duration=sum(it.ran for it in periods) / runs if runs else None,
        longest_duration=max(it.longest_run or 0.0 for it in periods) if runs else None,
    )


def _times(mean: float | None, longest: float | None) -> str:
    if mean is None or longest is None:
        return "not measured"
    return f"mean {duration(mean)}, longest {duration(longest)}"
