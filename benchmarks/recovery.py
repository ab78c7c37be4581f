"""How long a dead worker's job takes to finish elsewhere, with every setting at its default.

    ./dev run python benchmarks/recovery.py [--kills 5]

Two workers run. The one that holds the job is killed whole, with SIGKILL. The clock stops when
the caller has the result. Each kill comes at another moment between two renewals of the lease.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from celery import Celery

from onceproof import Onceproof, current_operation
from onceproof.config.local.child import Child
from onceproof.config.local.postgres import LocalPostgres
from onceproof.config.local.redis import LocalRedis
from onceproof.config.settings import Settings

LEASE_TTL = Settings().lease_ttl
PROMISED = 2 * LEASE_TTL + 5

app = Celery("recovery")
once = Onceproof(app)


@once.task(name="job", effect="idempotent")
def job(started):
    if current_operation().attempt == 1:
        Path(f"{started}.draft").write_text(str(os.getpgid(0)))
        Path(f"{started}.draft").rename(started)
        time.sleep(3600)
    return current_operation().attempt


def start_worker(name, folder):
    command = [sys.executable, "-m", "celery", "-A", "recovery", "worker", "-l", "INFO", "-n", name]
    worker = Child(name, command, log=folder / f"{name}.log", cwd=Path(__file__).parent)
    worker.wait_until(lambda: " ready." in worker.output())
    return worker


def kill_once(workers, started, after):
    result = job.delay(str(started))
    workers[0].wait_until(started.exists)
    time.sleep(after)
    [doomed] = [worker for worker in workers if worker.pid == int(started.read_text())]
    killed_at = time.monotonic()
    doomed.kill()
    workers.remove(doomed)
    if (attempt := result.get(timeout=10 * PROMISED)) != 2:
        sys.exit(f"The result came from attempt {attempt}, not from the second.")
    return time.monotonic() - killed_at


def measure(kills):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = stack.enter_context(LocalPostgres()), stack.enter_context(LocalRedis())
        os.environ.pop("ONCEPROOF_LEASE_TTL", None)
        os.environ.update(
            ONCEPROOF_DATABASE_URL=postgres.url,
            CELERY_BROKER_URL=redis.url,
            CELERY_RESULT_BACKEND=redis.url,
        )
        once.migrate()
        workers = []
        stack.callback(lambda: [worker.kill() for worker in workers])
        workers.append(start_worker("first", folder))
        for number in range(kills):
            workers.append(start_worker(f"worker{number}", folder))
            yield kill_once(workers, folder / f"job{number}", LEASE_TTL / 2 * number / kills)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=5)
    kills = parser.parse_args().kills
    if kills < 1:
        parser.error("--kills must be 1 or more")
    times = []
    for seconds in measure(kills):
        times.append(seconds)
        print(f"kill {len(times)}: {seconds:.1f} s", flush=True)
    print(
        f"median {statistics.median(times):.1f} s, longest {max(times):.1f} s; "
        f"promised: {PROMISED:g} s (lease_ttl {LEASE_TTL:g} s)"
    )
    return int(max(times) > PROMISED)


if __name__ == "__main__":
    sys.exit(main())
