"""An earlier dump is restored under workers that go on running."""

import subprocess
import sys

from onceproof.config.local.programs import postgres_folder

from .contenders import FLOW
from .stage import Stage
from .turns import wait

_UNHELD = """
    SELECT count(*) FROM onceproof.operations o WHERE state = 'pending' AND NOT EXISTS (
        SELECT FROM onceproof.outbox m WHERE m.key = o.key AND m.state = 'held'
    )
"""
_PENDING = "SELECT count(*) FROM onceproof.operations WHERE state = 'pending'"
_SUCCEEDED = "SELECT count(*) FROM onceproof.operations WHERE state = 'succeeded' AND task = 'pay'"
_IN_DOUBT = """
    SELECT array_agg(substr(key, 5)) FROM onceproof.operations
    WHERE state IN ('running', 'outcome_unknown')
"""
_TRIES = 10


def restore(postgres, figures, options):
    """pg_restore --clean of an earlier dump, in one transaction and not, under live workers."""
    jobs = options.jobs // 2
    for who, flags in (("one transaction", ["--single-transaction"]), ("many transactions", [])):
        # The backlog lasts for at least ten seconds, so it is under way at both moments.
        with Stage(postgres, FLOW.but(seconds=40 / jobs)) as stage:
            stage.warm_up(20)
            stage.drive("payments", jobs)
            dump = postgres.folder / f"{stage.database}.dump"
            wait(lambda: stage.redis.llen("effects") >= jobs // 10)
            _run("pg_dump", "--format=custom", f"--file={dump}", stage.database_url)
            wait(lambda: stage.redis.llen("effects") >= jobs // 2)
            tries = _run("pg_restore", "--clean", *flags, f"--dbname={stage.database_url}", dump)
            figures.add("Restore: runs of pg_restore", who, tries)
            wait(lambda: not stage.sql(_UNHELD), every=0.5)
            forgotten = len(dict(stage.ledger())) - stage.sql(_SUCCEEDED)
            figures.add("Restore: effects that Postgres forgot", who, forgotten, "over 0")
            stage.drive("settle_restore")
            wait(lambda: not stage.sql(_PENDING), every=0.5)
            in_doubt = set(stage.sql(_IN_DOUBT) or ())
            applied = [number for number, _ in stage.ledger()]
            figures.add("Restore: applied twice", who, len(applied) - len(set(applied)), "0")
            missing = jobs - len(in_doubt.union(applied))
            figures.add("Restore: neither applied nor in doubt", who, missing, "0")


def _run(program, *words):
    """Returns how often it ran. Postgres may end a deadlock with a worker by ending the restore."""
    for tries in range(1, _TRIES + 1):
        done = subprocess.run(
            [postgres_folder() / program, *words], capture_output=True, text=True, check=False
        )
        if not done.returncode:
            return tries
        if "deadlock detected" not in done.stderr or "--single-transaction" not in words:
            break
    sys.exit(f"{program} failed:\n{done.stderr}")
