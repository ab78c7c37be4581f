import psycopg
import pytest
from sqlalchemy.orm import Session

from onceproof import NotFound, StaleDecision
from onceproof.jobs.admin import retention
from onceproof.jobs.pipelines.verdict import Verdict
from onceproof.models.pipelines import evidence, run_output
from support.commands import Commands
from support.flower import Flower, words
from support.todos import await_review, everything_stored, finish
from support.waiting import PATIENCE, eventually

PRIVATE = {"title": "Treat measles", "body": "It is measles", "may_break": ["measles"]}


@pytest.fixture(scope="module")
def exports(module_sandbox):
    exports = module_sandbox.load("apps.exports")
    module_sandbox.worker("apps.exports")
    return exports


@pytest.fixture
def once(exports):
    return exports.once


def hashes(todo):
    return [(each.step, each.succeeded, each.files) for run in todo.runs for each in run.evidence]


def test_forgotten_todo_loses_its_text_and_is_still_proven(exports, once, module_sandbox, caplog):
    once.todos.add(pipeline="planned-export", key="done", params={"ill": "measles"}, **PRIVATE)
    once.reviews.revise("done", await_review(once, "done").version, "reviewer", "Mind measles")
    once.reviews.approve("done", await_review(once, "done", 2).version, by="reviewer")
    before = once.todos.wait("done", PATIENCE)
    assert "measles" in before.runs[0].plan

    erased = once.todos.forget("done", by="on-call")

    stored = everything_stored(module_sandbox)
    assert not [text for text in ("measles", "wrote 3 rows", "3 == 3") if text in stored]
    assert (erased.state, erased.title, erased.params) == ("done", "(erased)", {})
    assert erased.runs[0].verdict.passed
    assert erased.runs[0].verdict.checked == [
        "Version 2 of the plan was approved by reviewer.",
        "The verifier saw 1 file as recorded (SHA-256).",
        "1 check passed.",
    ]
    assert hashes(erased) == hashes(before)
    assert any(files for _, _, files in hashes(erased))
    assert once.todos.forget("done") == erased
    assert once.todos.add(pipeline="planned-export", key="done", **PRIVATE) == erased
    assert "another request" not in caplog.text
    assert exports.ledger.count("worker:done") == 1
    assert [event.type for event in once.events.list(key="done")].count("todo.forgotten") == 1


def test_failed_todo_goes_with_its_follow_up_and_is_shown(exports, once, module_sandbox):
    flower = Flower(module_sandbox, app="apps.exports")
    failed = finish(once, "failed", "planned-thrice", params={"verifier": "raise"}, **PRIVATE)
    run = Commands(exports)
    run("todos forget failed --dry-run")
    run("todos forget failed", answer="n\n", status=1)
    assert "invalid literal" in run("todos logs failed").stdout

    assert run.json("todos forget failed --yes")["erased_at"]

    stored = everything_stored(module_sandbox)
    assert not [text for text in ("measles", "invalid literal") if text in stored]
    assert once.todos.get(failed.follow_up).state == "cancelled"
    assert hashes(once.todos.get("failed")) == hashes(failed)
    flower.wait_ready()
    for key in ("failed", failed.follow_up):
        assert "it was forgotten" in run("todos", "show", key, "--diff").stdout
        assert "it was forgotten" in words(flower.get("/todo", key=key))
        assert run.json("todos", "logs", key) == []
    step = f"run:{failed.runs[0].id}:2:verifier"
    for command in ("todos list", "reviews show failed", f"ops show {step}", "events"):
        run(*command.split(), "--json")
        run(command)
    pages = flower.get(), flower.get("/todos"), flower.get("/operation", key=step)
    assert [page.status_code for page in pages] == [200] * 3
    flower.process.kill()


def test_forget_refuses_what_has_not_ended_and_changes_nothing(once, monkeypatch):
    monkeypatch.setattr(retention, "_TIME_TO_ANSWER", 0.01)
    once.todos.add("Wait", pipeline="elsewhere", key="waiting")
    finish(once, "unknown", "export", params={"worker": "raise"})
    for key in ("waiting", "unknown"):
        before = once.todos.get(key)
        with pytest.raises(StaleDecision, match="has not ended"):
            once.todos.forget(key)
        assert once.todos.get(key) == before
    with pytest.raises(NotFound):
        once.todos.forget("nothing")


def test_forget_rolls_back_with_the_callers_transaction(once):
    before = finish(once, "kept", "export")
    with Session(once._runtime.database.engine) as session:
        assert once.todos.forget("kept", session=session).erased_at
        session.rollback()
    assert once.todos.get("kept") == before


def test_evidence_and_verdicts_refuse_every_other_change(once, module_sandbox):
    whole, erased = (finish(once, key, "export").runs[0].id for key in ("whole", "erased"))
    once.todos.forget("erased")
    changes = [
        (whole, "UPDATE {schema}.evidence SET findings = {schema}.erased_findings(findings)"),
        (whole, "UPDATE {schema}.verdicts SET notes = {schema}.erased_notes(notes)"),
        (erased, "UPDATE {schema}.evidence SET findings = '{}'"),
        (erased, "UPDATE {schema}.evidence SET attempt = 9"),
        (erased, "UPDATE {schema}.verdicts SET passed = false"),
        (erased, "UPDATE {schema}.verdicts SET notes = '{}'"),
        (erased, "DELETE FROM {schema}.evidence"),
        (erased, "DELETE FROM {schema}.verdicts"),
    ]
    for run_id, change in changes:
        with pytest.raises(psycopg.errors.CheckViolation, match="append-only"):
            module_sandbox.sql(f"{change} WHERE run_id = %s", [run_id])


def test_attempt_that_was_given_up_cannot_write_text_afterwards(once, module_sandbox):
    run_id, database = finish(once, "late", "export").runs[0].id, once._runtime.database
    once.todos.forget("late")
    run_output.append(database, run_id, "worker", "mumps")
    late = (run_id, 1, "worker", 2, 1.0, '{"output": "mumps"}', "late", "run.worker", "{}")
    evidence.append(database, evidence.NewEvidence(*late))
    assert "mumps" not in everything_stored(module_sandbox)


def test_erasure_leaves_commits_and_takes_diffs_and_what_rules_said(once, module_sandbox):
    findings = '{"commit": "c0ffee", "diff": "+x", "changes": [1], "new": "x"}'
    notes = '{"checked": ["Rule passed: small (x\\n(y)).", "1 check passed: a (b)."]}'
    [(kept, verdict)] = module_sandbox.sql(
        "SELECT {schema}.erased_findings(%s)::json, {schema}.erased_notes(%s)::json",
        [findings, notes],
    )
    assert kept == {"commit": "c0ffee"}
    assert Verdict(passed=True, **verdict).checked == [
        "Rule passed: small.",
        "1 check passed.",
    ]


def test_prune_erases_todos_that_ended_and_passes_over_the_rest(
    exports, once, module_sandbox, monkeypatch
):
    monkeypatch.setattr(retention, "_BATCH", 1)
    run, sql = Commands(exports), module_sandbox.sql
    finish(once, "unsettled", "export", params={"worker": "raise"})
    done = finish(once, "old", "export", title="Treat rubella")
    failed = finish(once, "old failure", "export", params={"verifier": "failing"})
    busy = """SELECT 1 FROM {schema}.operations
        WHERE state IN ('pending', 'running') AND task <> 'onceproof.prepare'"""
    eventually(lambda: not sql(busy), "the validator's receipt")
    assert run.json("prune --older-than 1d --yes")["todos_erased"] == 0
    sql("DELETE FROM {schema}.events")  # as the first release's prune left them

    with once._runtime.database.engine.begin() as other:
        other.exec_driver_sql(
            f"SELECT FROM {module_sandbox.schema}.todos WHERE key = 'old' FOR UPDATE"
        )
        run("prune --older-than 0s --drop-keys --yes")
    assert once.todos.get("old") == done
    assert run.json("prune --older-than 0s --yes")["todos_erased"] == 1

    assert "rubella" not in everything_stored(module_sandbox)
    assert once.todos.get("old").runs[0].verdict.passed
    assert hashes(once.todos.get("old")) == hashes(done)
    assert once.operations.get(f"run:{done.runs[0].id}:1:worker").state == "succeeded"
    assert once.todos.get("old failure").erased_at
    assert once.todos.get(failed.follow_up).state == "open"
    assert not any(once.todos.get(key).erased_at for key in ("unsettled", failed.follow_up))
