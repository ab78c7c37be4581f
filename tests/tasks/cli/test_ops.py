import getpass
import json
import re
import subprocess

import pytest

from onceproof import OutcomeUnknown
from onceproof.jobs.base.escaping import line, quoted
from support.commands import Commands
from support.waiting import PATIENCE, eventually

OPERATION = {
    *("key", "task", "task_id", "state", "attempt", "revision", "idempotency_key"),
    *(
        "maybe_applied",
        "waits_for",
        "args",
        "kwargs",
        "result",
        "error",
        "created_at",
        "updated_at",
    ),
}
HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e[bold]x[/nope]"


@pytest.fixture(scope="module")
def shop(module_sandbox):
    shop = module_sandbox.load("apps.shop")
    module_sandbox.worker("apps.shop", pool="threads", concurrency=4)
    return shop


@pytest.fixture(scope="module")
def run(shop):
    return Commands(shop)


def ended(shop, *signatures):
    keys = [each.key for each in shop.once.enqueue_many(signatures)]
    return [shop.once.operations.wait(key, PATIENCE) for key in keys]


def unknowns(shop, *orders):
    return ended(shop, *(shop.mail.s(order, ["timeout", "ok"]) for order in orders))


def state(shop, key):
    return shop.once.operations.get(key).state


def deciders(shop, key):
    return [event.data["by"] for event in shop.once.events.list(key=key) if event.data.get("by")]


def test_list_filters_and_pages_newest_first(shop, run):
    ended(shop, *(shop.other_keyless.s(f"n{n}") for n in range(5)))
    whole = run.json("ops list --task other_keyless --state succeeded --since 1h")
    assert [each["args"] for each in whole] == [[f"n{n}"] for n in (4, 3, 2, 1, 0)]
    assert set(whole[0]) == OPERATION

    first = run("ops list --task other_keyless --limit 3")
    assert [row.split()[0] for row in first.stdout.splitlines()[1:]] == [
        each["key"] for each in whole[:3]
    ]
    [onward] = re.findall(r"--after=\S+", first.stderr)
    assert run.json(f"ops list --task other_keyless {onward}") == whole[3:]
    assert run.json("ops list --task other_keyless --until 1h") == []


def test_show_tells_the_story_and_its_commands_can_be_pasted(shop, run):
    [unknown] = unknowns(shop, "it's 7")
    told = run("ops", "show", unknown.key).stdout
    for fact in ('"it\'s 7"', unknown.idempotency_key, "attempt 1 began", "TimeoutError: no reply"):
        assert fact in told
    choices = {
        each["action"]: each["command"] for each in run.json("ops", "show", unknown.key)["next"]
    }
    assert list(choices) == ["applied", "run_again", "not_applied"]
    assert all(command in told for command in choices.values())

    run.paste(choices["not_applied"], answer="y\n")
    [retry, _forget] = run.json("ops", "show", unknown.key)["next"]
    run.paste(retry["command"])
    assert shop.once.operations.wait(unknown.key, PATIENCE).result == {"attempt": 2}


def test_pasted_command_survives_a_key_that_looks_like_an_option(shop, run):
    shop.once.enqueue(shop.keyless.s("x").set(countdown=3600), key="--yes")
    [cancel] = json.loads(run("ops show --json -- --yes").stdout)["next"]
    for _ in range(2):
        run.paste(cancel["command"])
    assert state(shop, "--yes") == "cancelled"


@pytest.mark.parametrize("word", ["a b'c$(d)", "right\u202eleft\\'"])
def test_shell_reads_back_the_word_that_was_printed(word):
    echoed = subprocess.check_output(["bash", "-c", f"printf %s {line(quoted(word))}"])
    assert echoed.decode() == word


def test_show_finds_an_operation_by_the_id_that_flower_shows(shop, run):
    [done] = ended(shop, shop.charge.s("by-id"))
    assert run.json("ops", "show", done.task_id)["key"] == "charge:by-id"


def test_part_of_a_key_is_refused_with_the_candidates(shop, run):
    unknowns(shop, "part-70")
    refusal = run("ops resolve mail:part-7 applied --yes", status=1)
    assert "mail:part-70" in refusal.stderr
    assert state(shop, "mail:part-70") == "outcome_unknown"


def test_task_name_with_two_meanings_is_refused_with_both(shop, run):
    for name in ("eu.notify", "us.notify"):
        shop.once.enqueue(shop.app.signature(name, countdown=3600), key=name)
    assert "eu.notify, us.notify" in run("ops cancel --task notify --yes", status=1).stderr
    assert run.json("ops cancel --task eu.notify --yes")["selected"] == ["eu.notify"]
    assert state(shop, "us.notify") == "pending"


@pytest.mark.parametrize(
    ("flag", "answer", "status"), [("", "", 1), ("", "n\n", 1), ("--dry-run --yes", "y\n", 0)]
)
def test_resolve_changes_nothing_without_a_yes(shop, run, flag, answer, status):
    [before] = unknowns(shop, "unasked")
    shown = run(f"ops resolve mail:unasked applied {flag}", answer=answer, status=status)
    assert "mail:unasked" in shown.stdout
    assert "Nothing was changed" in shown.stderr
    assert shop.once.operations.get(before.key) == before


def test_resolve_gives_callers_the_result_and_records_the_login_name(shop, run, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    caller = shop.mail.delay("result", ["timeout"])
    with pytest.raises(OutcomeUnknown):
        caller.get(timeout=PATIENCE)
    run("""ops resolve mail:result applied --result '{"id": 7}' --yes""")
    assert shop.mail.delay("result", ["timeout"]).get(timeout=PATIENCE) == {"id": 7}
    assert deciders(shop, "mail:result") == [getpass.getuser()]


def test_bulk_change_covers_only_what_was_previewed(shop, run, monkeypatch):
    kept, overtaken = unknowns(shop, "race-1", "race-2")

    def meanwhile(*_, **__):
        shop.once.operations.resolve(overtaken, "not_applied", by="a colleague")
        unknowns(shop, "race-3")
        return True

    monkeypatch.setattr("onceproof.tasks.cli.consent.is_given", meanwhile)
    tally = run.json("ops resolve --prefix mail:race- applied --by on-call", status=1)
    assert tally["changed"] == [{"key": kept.key, "state": "succeeded"}]
    assert [each["key"] for each in tally["refused"]] == [overtaken.key]
    assert [state(shop, f"mail:race-{n}") for n in (2, 3)] == ["failed", "outcome_unknown"]
    assert deciders(shop, kept.key) == ["on-call"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_file_of_keys_is_read_with_any_mark_quotes_and_line_endings(shop, run, tmp_path, encoding):
    one, two = unknowns(shop, "café-1", "café-2")
    text = f'{one.key} \r\n\r\n"{two.idempotency_key}"\r\n{one.idempotency_key}\r\n'
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    tally = run.json(f"ops resolve --keys-from {tmp_path}/keys applied --dry-run")
    assert tally["selected"] == [one.key, two.key]


def test_file_with_a_line_that_names_nothing_changes_nothing(shop, run):
    unknowns(shop, "listed")
    lines = "mail:listed\nop1_wrong\n"
    refusal = run("ops resolve --keys-from - applied --yes", answer=lines, status=1)
    assert "op1_wrong" in refusal.stderr
    assert state(shop, "mail:listed") == "outcome_unknown"


def test_empty_file_of_keys_is_taken_for_a_failed_export(run):
    assert "empty" in run("ops resolve --keys-from - applied --yes", answer="\n", status=1).stderr


def test_bulk_resolve_settles_a_step_and_leaves_its_parent_to_go_on(shop, run):
    ended(shop, shop.ship.s("stuck", notify=["timeout"]))
    [step] = run.json("ops show ship:stuck")["next"]
    assert step["command"].endswith("ops show 'ship:stuck#notify'")
    assert run.json("ops resolve --prefix ship:stuck applied -y")["selected"] == [
        "ship:stuck#notify"
    ]
    assert shop.once.operations.wait("ship:stuck", PATIENCE).state == "succeeded"
    assert shop.ledger.count("ship:stuck#notify") == 1


def test_resolving_the_parent_of_an_unknown_step_is_refused_before_any_preview(shop, run):
    ended(shop, shop.ship.s("early", notify=["timeout"]))
    done = run("ops resolve ship:early applied -y", status=1)
    assert "Settle the step 'ship:early#notify'" in done.stderr
    assert "for good" not in done.stdout + done.stderr
    run("ops resolve ship:early#notify applied -y")
    assert shop.once.operations.wait("ship:early", PATIENCE).state == "succeeded"


def test_retry_in_bulk_takes_only_failures_that_match(shop, run):
    ended(shop, shop.mail.s("again-1", ["refused", "ok"]), shop.mail.s("again-2", ["unreachable"]))
    run("ops retry --prefix mail:again- --error DECLINED --by on-call", answer="yes\n")
    assert shop.once.operations.wait("mail:again-1", PATIENCE).state == "succeeded"
    assert state(shop, "mail:again-2") == "failed"
    assert deciders(shop, "mail:again-1") == ["on-call"]


@pytest.mark.parametrize("command", ["cancel", "retry", "reconcile", "resolve {} applied -y"])
def test_change_that_does_not_fit_the_state_is_refused(shop, run, command):
    ended(shop, shop.charge.s("final"))
    words = command.format("charge:final") if "{}" in command else f"{command} charge:final"
    assert "is succeeded" in run(f"ops {words}", status=1).stderr


def test_cancel_of_a_running_operation_does_not_claim_that_it_has_stopped(shop, run):
    with shop.ledger.hold("before charge:busy") as gate:
        shop.once.enqueue(shop.charge.s("busy"))
        gate.wait_for_arrival()
        assert "It is running" in run("ops cancel charge:busy").stdout
    assert shop.once.operations.wait("charge:busy", PATIENCE).state == "succeeded"


@pytest.mark.parametrize("key", ["wire:late", "ship:late#notify"])
def test_reconcile_is_asked_again_after_it_had_given_up(shop, run, module_sandbox, key):
    whole = key.partition("#")[0]
    shop.ledger.record(f"silent {key}")
    wire, ship = shop.wire.s("late", ["timeout"]), shop.ship.s("late", ["ok"], ["timeout"], True)
    shop.once.enqueue(wire if key == whole else ship)
    shop.ledger.wait_for(f"asked {key}")
    long_ago = "UPDATE {schema}.operations SET unknown_since = now() - interval '2h' WHERE key = %s"
    module_sandbox.sql(long_ago, [key])
    assert shop.once.operations.wait(whole, PATIENCE).state == "outcome_unknown"

    asked = shop.ledger.count(f"asked {key}")
    run("ops", "reconcile", key, "--by", "on-call")
    shop.ledger.wait_for(f"asked {key}", asked + 1)
    assert "on-call" in deciders(shop, key)
    assert shop.ledger.count(key) == 1


def test_reconcile_is_refused_for_a_task_that_has_none(shop, run):
    unknowns(shop, "mute")
    assert "has no reconcile function" in run("ops reconcile mail:mute", status=1).stderr


def test_review_is_decided_only_at_the_version_that_was_read(shop, run):
    for order in ("yes", "no"):
        shop.once.enqueue(shop.refund.s(order))
        eventually(lambda order=order: shop.once.reviews.get(f"refund:{order}"), "a review")
    waiting = run("reviews list --limit 1")
    assert "refund:yes" in waiting.stdout
    [onward] = re.findall(r"--after=\S+", waiting.stderr)
    assert [each["key"] for each in run.json(f"reviews list {onward}")] == ["refund:no"]

    shown = run("reviews show refund:yes").stdout
    assert "order='yes'" in shown
    run("reviews approve refund:yes", status=2)
    run("reviews approve refund:yes --version 2", status=1)
    run("reviews revise refund:yes --version 1 --feedback less", status=1)
    run.paste(re.search(r"onceproof .* approve .*", shown)[0])
    assert shop.once.operations.wait("refund:yes", PATIENCE).state == "succeeded"
    run("reviews deny refund:yes --version 1", status=1)

    denied = run.json("reviews deny refund:no --version 1 --reason late --by on-call")
    assert (denied["state"], denied["reason"], denied["decided_by"]) == (
        "denied",
        "late",
        "on-call",
    )
    assert run.json("reviews list --state denied") == [denied]
    assert shop.ledger.count("refund:no") == 0


def test_events_begin_with_the_latest_or_after_a_cursor(shop, run):
    ended(shop, shop.charge.s("logged"))
    own = run.json("events --key charge:logged")
    assert [each["type"] for each in own] == [
        f"operation.{word}" for word in ("pending", "running", "succeeded")
    ]
    assert set(own[0]) == {"cursor", "type", "key", "at", "data"}
    assert run.json("events --key charge:logged --limit 1") == own[-1:]
    assert run.json(f"events --since {own[0]['cursor'] - 1} --limit 1") == own[:1]
    assert run.json("events --limit 1")[0]["cursor"] >= own[-1]["cursor"]


def test_users_text_cannot_disturb_the_terminal_or_show_a_password(shop, run):
    secrets = {"password": "hunter22", "url": "postgresql://app:hunter22@db/shop"}
    key = "charge:\u202e[red]"
    ended(shop, shop.charge.s("\u202e[red]", cents=[HOSTILE, secrets, float("nan")]))
    shop.once.enqueue(shop.keyless.s(HOSTILE).set(countdown=3600), key="hostile")
    outputs = [
        run("ops", "cancel", "hostile", "--by", HOSTILE, "--dry-run"),
        run("ops", "cancel", "hostile", "--by", HOSTILE),
        run("ops", "show", HOSTILE, status=2),
        run("ops", "list", "--state", HOSTILE, status=2),
    ]
    for words in (["ops", "list"], ["ops", "show", key], ["ops", "show", "hostile"], ["events"]):
        outputs += [run(*words, "--json"), run(*words)]
    everything = b"".join(each.output_bytes for each in outputs).decode()
    assert r"\x1b[2J" in everything
    assert "[bold]x[/nope]" in everything
    assert all(character.isprintable() or character == "\n" for character in everything)
    assert "hunter22" not in everything


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("opz", "did you mean 'ops'"),
        ("ops list --state done", "outcome_unknown"),
        ("ops list --since yesterday", "neither an age"),
        ("ops list --since 99999999999d", "neither an age"),
        ("ops list --limit 0", "--limit"),
        ("ops show ''", "1 to"),
        ("ops cancel", "Say which"),
        ("ops cancel --task '' --yes", "--task is empty"),
        ("ops cancel a --task b", "only one"),
        ("ops retry --state succeeded", "applies to failed"),
        ("ops resolve mail:1", "applied, not_applied, run_again"),
        ("ops resolve mail:1 applied --result '{'", "not JSON"),
        ("ops resolve mail:1 run_again --result 1", "Only the outcome applied"),
        ("ops resolve mail:1 applied --by ' '", "who decides"),
        ("ops resolve --keys-from missing.txt applied", "cannot be read"),
        ("ops resolve --keys-from - applied", "--yes"),
        ("events --since -1", "--since"),
        ("prune --older-than 30", "30d"),
        ("prune --drop-keys", "needs --older-than"),
        ("todos add x --params '[]'", "JSON object"),
        ("todos add x --timeout 5", "--wait"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(run, words, cause):
    result = run(words, status=2)
    [message] = result.output.splitlines()
    assert cause in message
