import json
import re
from pathlib import Path

from support.commands import Commands
from support.waiting import eventually

RUNBOOK = Path(__file__).parents[3] / "docs" / "operating.md"
ORDERS = range(1, 61)


def test_runbook_takes_a_held_task_through_an_outage_with_one_charge_each(sandbox, monkeypatch):
    billing = sandbox.load("apps.billing")
    sandbox.worker("apps.billing", args=["--loglevel=CRITICAL"])
    monkeypatch.chdir(sandbox.folder)
    run, once, ledger = Commands(billing), billing.once, billing.ledger
    status, pause, resume, causes, show, listing, applied, again, status_after, _doctor = (
        re.findall(r"celery -A billing onceproof (.+)", RUNBOOK.read_text())
    )

    def count(*states):
        found = once._runtime.overview.status().operations
        return sum(found[state].number for state in states)

    once.enqueue_many(billing.charge.s(order, 1200) for order in ORDERS)
    eventually(lambda: run.json("status")["held"]["tasks"], "the breaker")
    assert re.search(r"\d+ +apps.billing.charge +breaker .* endings in a row", run(status).stdout)
    assert "Paused apps.billing.charge" in run(pause).stdout
    (ledger.folder / "recovered").touch()
    assert "Resumed apps.billing.charge" in run(resume).stdout
    eventually(lambda: count("outcome_unknown", "succeeded") == len(ORDERS), "the backlog")

    unknown = [each["key"] for each in json.loads(run(listing).stdout)]
    assert 20 <= len(unknown) <= 40
    overview = run(causes).stdout
    assert re.search(rf"{len(unknown)} +apps.billing.charge .* TimeoutError: payments", overview)
    assert "Held" not in overview
    story = run(show).stdout
    assert "may or may not have been applied" in story
    assert once.operations.get("charge:1").idempotency_key in story

    export = [ledger.entries(key)[0]["provider_key"] for key in unknown if ledger.count(key)]
    Path("applied.txt").write_text("\n".join(export))
    assert f"Settled {len(export)} operations as applied" in run(applied, answer="y\n").stdout
    rest = len(unknown) - len(export)
    assert f"Settled {rest} operations to be run again" in run(again, answer="y\n").stdout

    eventually(lambda: count("succeeded") == len(ORDERS), "the repeats")
    assert ledger.counts("charge:") == {f"charge:{order}": 1 for order in ORDERS}
    assert "unknown" not in run(status_after).stdout.lower()
