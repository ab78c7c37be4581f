"""What an operator waits for, with a million operations: ./dev run python benchmarks/operating.py

It fills a private Postgres that has the default settings, and times the calls behind `status`,
`ops list`, `ops show` and Flower's tab: first over a long history, then with a backlog on top.
Times are taken around the calls, so they include the driver and Python. It also times the sweeper
as it indexes that history for search, and as it follows the events of new jobs. The exit status is
1 if any median is over 200 ms, or following a job takes over a twentieth of what the job takes.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import islice

import psycopg
from celery import Celery
from compare.usage import cpu_seconds

from onceproof import Onceproof, State
from onceproof.config.local.postgres import LocalPostgres
from onceproof.jobs.admin.overview import Criteria
from onceproof.jobs.admin.summarising import summarise
from onceproof.tasks.runtime import Runtime

LIMIT_MS = 200
REPEATS = 7
PAGE = 100
DAYS = 30
FOLLOWED = 50_000
# Less processor time than any job in docs/performance.md takes.
JOB_MICROSECONDS = 600

# Rare rows sit where a careless plan finds them last: the failures and one task are the oldest.
HISTORY = """
INSERT INTO operations (
    key, task, task_id, fingerprint, state, attempt, claim, policy, arguments_type, arguments,
    result_type, result, error, created_at, updated_at
)
SELECT 'charge:' || n, CASE WHEN n <= 50 THEN 'shop.retired' ELSE 'shop.task' || mod(n, 20) END,
    gen_random_uuid(), md5(n::text), state, 1, left(md5(n::text), 24), '{}', 'application/json',
    '[[' || n || ', 1200], {}, {"callbacks":null,"errbacks":null,"chain":null,"chord":null}]',
    'application/json', '{"id": "ch_' || md5(n::text) || '"}',
    CASE WHEN state <> 'succeeded' THEN 'TimeoutError: no reply' END, at, at
FROM generate_series(1, %(stored)s) n, LATERAL (SELECT CASE
    WHEN n <= %(stored)s / 50 THEN 'failed'
    WHEN n - %(stored)s / 2 BETWEEN 1 AND 400 THEN 'outcome_unknown'
    ELSE 'succeeded' END AS state,
    now() - make_interval(secs => %(days)s * 86400.0 * (%(stored)s - n) / %(stored)s) AS at
) made
"""
EVENTS = """
INSERT INTO events
SELECT 3 * id + step, 'operation.' || (ARRAY['pending', 'running', state])[step + 1], key,
    created_at, jsonb_build_object('task', task, 'attempt', 1)
FROM operations, generate_series(0, 2) step
"""
# As the migration finds a history: all of it is yet to be indexed.
UPGRADED = """
WITH numbered AS (INSERT INTO last_cursor (position) SELECT max(position) FROM events RETURNING *)
UPDATE summary_cursor SET position = (SELECT position FROM numbered),
    unindexed_blocks = (SELECT max(id) / 256 + 1 FROM operations)
"""
TRACEBACKS = """
INSERT INTO attempt_endings (key, attempt, is_reconcile, ending, error, traceback)
SELECT key, 1, false, 'raised', error, repeat(md5(key), 50) FROM operations WHERE error IS NOT NULL
"""
PERIODS = """
INSERT INTO task_periods
SELECT seconds, to_timestamp((floor(date_part('epoch', now()) / seconds) - back) * seconds),
    'shop.task' || n, 100, 1, 1, 1, 100, 10, 1, 100, 10, 1
FROM generate_series(0, 19) n, (VALUES (60, 60), (1800, 48)) lengths(seconds, kept),
    generate_series(0, kept) back
"""
JOBS = f"""
WITH added AS (
    INSERT INTO operations
        (key, task, task_id, state, attempt, revision, first_due_at, window_from, claim, policy)
    SELECT 'tax:' || %(stored)s + n, 'shop.task' || mod(n, 20), gen_random_uuid(), 'succeeded', 1,
        3, now(), now(), left(md5(n::text), 24), '{{}}'
    FROM generate_series(1, {FOLLOWED}) n RETURNING *
)
INSERT INTO events (type, key, data)
SELECT 'operation.' || (ARRAY['pending', 'running', state])[step + 1], key,
    jsonb_build_object('task', task, 'attempt', least(step, 1))
FROM added, generate_series(0, 2) step
-- All are enqueued first, and then drained in batches.
ORDER BY step > 0, id / 50, step, id
"""
TODOS = """
INSERT INTO todos (id, key, title, pipeline, state, request)
SELECT n, 'fix:' || n, 'Fix number ' || n, 'fix', 'open', '{}' FROM generate_series(1, 10000) n
"""
REVIEWS = """
INSERT INTO reviews (key, version, kind, state, subject)
SELECT 'charge:' || n, 1, 'operation', CASE WHEN n > 200 THEN 'approved' ELSE 'open' END, 'charge()'
FROM generate_series(1, 10000) n
"""
BACKLOG = """
WITH added AS (
    INSERT INTO operations (key, task, task_id, state, due_at, arguments_type, arguments)
    SELECT 'mail:' || n, 'shop.mail', gen_random_uuid(), 'pending', now(), 'application/json',
        '[[' || n || '], {}, {}]'
    FROM generate_series(1, %(stored)s / 4) n RETURNING *
), logged AS (
    INSERT INTO events (type, key, data)
    SELECT 'operation.pending', key, jsonb_build_object('task', task, 'attempt', 0) FROM added
)
INSERT INTO outbox (key, task, task_id, state, queue, envelope, body_type, body)
SELECT key, task, task_id, 'sent', 'celery', '{"v":1}', arguments_type, arguments FROM added
"""


def execute(url: str, stored: int, *statements: str) -> None:
    with psycopg.connect(url, autocommit=True, options="-c search_path=onceproof") as connection:
        for statement in statements:
            connection.execute(statement, {"stored": stored, "days": DAYS})
        # As autovacuum would by now, and so that it does not run during the timing.
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def questions(runtime: Runtime, stored: int) -> dict[str, Callable[[], object]]:
    overview, todos = runtime.overview, runtime.pipelines.inspection
    middle, now = f"charge:{stored // 2}", datetime.now(UTC)

    def listing(after: str | None = None, **criteria: object) -> Callable[[], object]:
        return lambda: overview.find(Criteria(**criteria), PAGE, after)

    def page(key: str) -> object:
        return overview.attempts_with_steps(overview.history(key))

    def searching(text: str, matches: int) -> Callable[[], object]:
        assert len(overview.search(text, PAGE)) >= matches, text
        return lambda: overview.search(text, PAGE)

    oldest = overview.history("charge:100").operation

    def status() -> object:
        return overview.status(), overview.causes(), todos.counts()

    return {
        "status": status,
        "ops list": listing(),
        "ops list --state outcome_unknown": listing(state=State.OUTCOME_UNKNOWN),
        "ops list --state failed --task": listing(state=State.FAILED, task="shop.task3"),
        "ops list --state succeeded": listing(state=State.SUCCEEDED),
        "ops list --state succeeded --task": listing(state=State.SUCCEEDED, task="shop.task3"),
        "ops list --state pending --task": listing(state=State.PENDING, task="shop.task3"),
        "ops list --task (long retired)": listing(task="shop.retired"),
        "ops list --task --since 1h": listing(task="shop.task3", since=now - timedelta(hours=1)),
        "ops list --since 10s": listing(since=now - timedelta(seconds=10)),
        "ops list --until 20d": listing(until=now - timedelta(days=20)),
        "ops list --state failed --error": listing(state=State.FAILED, error="no such text"),
        "ops list --prefix": listing(prefix="charge:77"),
        "ops list --prefix --state": listing(prefix="charge:", state=State.OUTCOME_UNKNOWN),
        "ops list --after (half way)": listing(after=middle),
        "ops show; an operation's page": lambda: page(f"charge:{stored // 2 + 1}"),
        "ops search, an order id": searching(str(stored // 17), 1),
        "ops search, a part of every key": searching("charge", PAGE),
        "ops search, a whole key": searching(middle, 1),
        "ops search, a provider key": searching(oldest.idempotency_key, 1),
        "ops search, a Celery id": searching(oldest.task_id, 1),
        "ops search, no match": searching("no such order", 0),
        "trends, 20 tasks, an hour": lambda: overview.trends("hour"),
        "trends, 20 tasks, a day": lambda: overview.trends("day"),
        "the tab's front page": lambda: (
            status(),
            overview.reviews(limit=8),
            [todos.summary(todo.key) for todo in todos.summaries("open", limit=8)],
        ),
        "the tab's search": lambda: (
            overview.search("charge:77", 8),
            todos.summaries(search="charge:77", limit=8),
        ),
    }


def median_ms(ask: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        ask()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def seconds_to_summarise(runtime: Runtime) -> float:
    runtime.events.latest_cursor()
    started = time.perf_counter()
    while summarise(runtime.database):
        pass
    return time.perf_counter() - started


def processor_seconds(postgres: LocalPostgres) -> float:
    """Of the server and this process. It leaves out what else the machine does."""
    return cpu_seconds(postgres.child.pid) + time.process_time()


def pruned_per_second(runtime: Runtime) -> float:
    started = time.perf_counter()
    batches = islice(runtime.retention.prune(datetime.now(UTC) - timedelta(days=1)), 200)
    return sum(batch["operations"] for batch in batches) / (time.perf_counter() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=1_000_000, help="operations in the history")
    stored = parser.parse_args().stored
    with LocalPostgres(durable=True) as postgres:
        once = Onceproof(Celery("operating"), database_url=postgres.url)
        once.migrate()
        runtime, columns = once._runtime, []
        history = HISTORY, EVENTS, UPGRADED, TRACEBACKS, PERIODS, TODOS, REVIEWS
        summarising = []
        for statements in (history, (BACKLOG,)):
            print("Filling the database...", file=sys.stderr)
            execute(postgres.url, stored, *statements)
            summarising.append(seconds_to_summarise(runtime))
            asked = questions(runtime, stored)
            columns.append({name: median_ms(ask) for name, ask in asked.items()})
        execute(postgres.url, stored, JOBS)
        runtime.events.latest_cursor()
        before = processor_seconds(postgres)
        seconds_to_summarise(runtime)
        per_job = (processor_seconds(postgres) - before) / FOLLOWED * 1e6
        estimate = runtime.overview.status().operations[State.SUCCEEDED].number
        exact = runtime.overview.status(exactly=True).operations[State.SUCCEEDED].number
        pruning = pruned_per_second(runtime)
        runtime.close()

    print(f"| Median of {REPEATS}, in ms | {stored:,} stored | and {stored // 4:,} waiting |")
    print("|---|--:|--:|")
    for name in columns[0]:
        print(f"| {name} | {columns[0][name]:.0f} | {columns[1][name]:.0f} |")
    print(f"\nstatus estimates {estimate:,} succeeded, of {exact:,}.")
    print(f"prune erases {pruning:,.0f} operations a second.")
    print(f"After an upgrade, the history is indexed for search in {summarising[0]:.0f} s.")
    share = per_job / JOB_MICROSECONDS
    print(f"Search and charts take {per_job:.0f} µs of CPU a job: {share:.1%} of the cheapest job.")
    is_slow = any(ms > LIMIT_MS for column in columns for ms in column.values())
    return int(is_slow or share > 1 / 20)


if __name__ == "__main__":
    sys.exit(main())
