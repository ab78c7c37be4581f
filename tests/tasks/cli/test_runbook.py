import json
import re
from pathlib import Path

from support.commands import Commands
from support.waiting import eventually

RUNBOOK = Path(__file__).parents[3] / "docs" / "operating.md"
ORDERS = range(1, 401)


def test_runbook_clears_400_unknowns_with_one_charge_each(sandbox, monkeypatch):
    billing = sandbox.load("apps.billing")
    sandbox.worker("apps.billing", args=["--loglevel=CRITICAL"])
    monkeypatch.chdir(sandbox.folder)
    run, once, ledger = Commands(billing), billing.once, billing.ledger
    status, show, listing, applied, again, status_after, _doctor = re.findall(
        r"celery -A billing onceproof (.+)", RUNBOOK.read_text()
    )

    def count(state):
        return once._runtime.overview.status().operations[state].number

    once.enqueue_many(billing.charge.s(order, 1200) for order in ORDERS)
    eventually(lambda: count("outcome_unknown") == 400, "the outage")
    (ledger.folder / "recovered").touch()

    overview = run(status).stdout
    assert re.search(r"400 +apps.billing.charge .* TimeoutError: payments.example did", overview)
    assert "onceproof -A apps.billing ops show charge:1\n" in overview
    story = run(show).stdout
    assert "may or may not have been applied" in story
    assert once.operations.get("charge:1").idempotency_key in story
    assert sorted(each["args"][0] for each in json.loads(run(listing).stdout)) == list(ORDERS)

    export = [ledger.entries(key)[0]["provider_key"] for key in ledger.counts("charge:")]
    Path("applied.txt").write_text("\n".join(export))
    assert "Settled 100 operations as applied" in run(applied, answer="y\n").stdout
    assert "Settled 300 operations to be run again" in run(again, answer="y\n").stdout

    eventually(lambda: count("succeeded") == 400, "the repeats")
    assert ledger.counts("charge:") == {f"charge:{order}": 1 for order in ORDERS}
    assert "unknown" not in run(status_after).stdout.lower()
