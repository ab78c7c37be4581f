from datetime import UTC, datetime, timedelta

import pytest

from onceproof.jobs.admin.overview import Count, Criteria
from onceproof.models.admin import counts as table_counts
from onceproof.models.admin import search

START = datetime(2030, 1, 1, tzinfo=UTC)
STORED = 6_000


@pytest.fixture(scope="module")
def overview(module_sandbox):
    """One a minute, a little out of order, with gaps in the ids."""
    once = module_sandbox.load("apps.shop").once
    module_sandbox.sql(
        """INSERT INTO {schema}.operations (id, key, task, task_id, state, error, created_at)
        SELECT n * 7, 'k_' || n, 'task' || mod(n, 3), 'id', CASE mod(n, 10)
                WHEN 0 THEN 'failed' WHEN 1 THEN 'outcome_unknown' ELSE 'succeeded' END,
            CASE WHEN mod(n, 10) < 2 THEN 'TimeoutError: ' || n END,
            %s + make_interval(mins => n + mod(n, 4))
        FROM generate_series(1, %s) n""",
        [START, STORED],
    )
    return once._runtime.overview


@pytest.mark.parametrize("state", [None, "failed", "succeeded"])
@pytest.mark.parametrize("task", [None, "task1"])
@pytest.mark.parametrize("prefix", [None, "k_3"])
def test_pages_hold_exactly_what_the_filters_say(overview, monkeypatch, state, task, prefix):
    monkeypatch.setattr(overview, "_max_page", 97)
    since, until = (START + timedelta(minutes=minutes) for minutes in (2_990, 3_500))
    states = {0: "failed", 1: "outcome_unknown"}
    expected = [
        f"k_{n}"
        for n in range(STORED, 0, -1)
        if 2_990 <= n + n % 4 < 3_500
        and state in (None, states.get(n % 10, "succeeded"))
        and task in (None, f"task{n % 3}")
        and f"k_{n}".startswith(prefix or "")
    ]
    criteria = Criteria(state=state, task=task, prefix=prefix, since=since, until=until)
    found = [each.key for each in overview.find_all(criteria)]
    assert found == (sorted(expected) if prefix else expected)


def test_times_are_turned_into_a_narrow_span_of_ids(overview):
    low, high = search.ids_around(overview._database, START + timedelta(minutes=3_000))
    assert 10_000 < low < 21_000 < high < 32_000


@pytest.mark.parametrize(
    "criteria", [Criteria(prefix="k%"), Criteria(prefix="__1"), Criteria(error="%")]
)
def test_wildcards_are_only_text(overview, criteria):
    assert overview.find(criteria) == []


@pytest.mark.parametrize(("is_old_server", "error"), [(False, 0.05), (True, 0.3)])
def test_counts_are_exact_until_they_say_that_they_are_not(
    overview, monkeypatch, is_old_server, error
):
    if is_old_server:
        monkeypatch.setattr(table_counts, "_READS_SINGLE_PAGES_FROM", 10**9)
    assert overview.status().operations["succeeded"] == Count(4_800, True)
    monkeypatch.setattr(table_counts, "_PAGES_READ_WHOLE", 60)
    monkeypatch.setattr(table_counts, "_PAGES_SAMPLED", 60)
    counts = overview.status().operations
    assert (counts["failed"], counts["pending"]) == (Count(600, True), Count(0, True))
    assert not counts["succeeded"].is_exact
    assert counts["succeeded"].number == pytest.approx(4_800, rel=error)
    assert overview.status(exactly=True).operations["succeeded"] == Count(4_800, True)


def test_a_backlog_too_large_to_count_is_estimated_and_the_rest_stays_exact(sandbox, monkeypatch):
    overview = sandbox.load("apps.shop").once._runtime.overview
    sandbox.sql(
        """INSERT INTO {schema}.outbox (task, task_id, state, envelope, body_type, body)
        SELECT 'task', n, CASE WHEN n <= 3 THEN 'kept' WHEN n <= 40003 THEN 'due' ELSE 'sent' END,
            '', '', ''
        FROM generate_series(1, 110003) n"""
    )
    monkeypatch.setattr(table_counts, "_PAGES_READ_WHOLE", 300)
    counts = overview.status().outbox
    assert (counts["kept"], counts["due"], counts["taken"]) == (Count(3), Count(40_000), Count(0))
    assert counts["sent"] == (pytest.approx(70_000, rel=0.02), False)


def test_unknowns_are_grouped_by_task_and_type_of_error(overview):
    causes = overview.causes()
    assert [(each.task, each.error_type, each.operations) for each in causes] == [
        (f"task{n}", "TimeoutError", 200) for n in range(3)
    ]
    assert (causes[1].example_key, causes[1].example_error) == ("k_1", "TimeoutError: 1")
