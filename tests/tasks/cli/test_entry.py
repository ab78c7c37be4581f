"""The command as a shell runs it."""

import json
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from onceproof.config.local.ports import free_port
from onceproof.tasks.cli.entry import main
from support.commands import Commands


def every_command(group=main, words=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield (*words, name)
        if isinstance(command, click.Group):
            yield from every_command(command, (*words, name))


@pytest.mark.parametrize("words", list(every_command()), ids=" ".join)
def test_help_has_an_example_and_needs_no_app(words):
    result = CliRunner().invoke(main, ["-A", "no.such.app", *words, "--help"])
    assert result.exit_code == 0
    examples = [line.split() for line in result.stdout.splitlines()[1:]]
    has_example = any(line[:1] == ["onceproof"] and words[-1] in line for line in examples)
    assert has_example or words == ("demo",)  # it takes nothing


def test_plain_celery_call_loads_only_the_entry_point():
    code = "import celery.bin.celery, sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {name for name in loaded if name.startswith("onceproof.")} == {
        *("onceproof.tasks", "onceproof.tasks.inspect_command"),
        *("onceproof.tasks.cli", "onceproof.tasks.cli.entry"),
    }
    assert not loaded & {"sqlalchemy", "psycopg", "pydantic", "rich"}


def test_app_that_cannot_be_loaded_is_bad_usage_in_one_line():
    result = CliRunner().invoke(main, ["-A", "no_such_app", "status"])
    assert result.exit_code == 2
    [message] = result.output.splitlines()
    assert "no_such_app" in message


def test_missing_migration_names_the_command_and_migrate_mends_it(sandbox):
    run = Commands(sandbox.load("apps.shop", migrate=False))
    assert "celery -A apps.shop onceproof migrate" in run("status", status=1).stderr
    run("migrate")
    assert run.json("status")["operations"]["succeeded"] == 0


@pytest.mark.parametrize("words", ["status", "ops list", "events -f", "todos logs a", "migrate"])
def test_database_that_is_down_gets_one_line_without_its_password(sandbox, words):
    sandbox.env["ONCEPROOF_DATABASE_URL"] = f"postgresql://app:hunter22@127.0.0.1:{free_port()}/db"
    result = Commands(sandbox.load("apps.shop", migrate=False))(words, status=1)
    [message] = result.output.splitlines()
    assert "Cannot connect to Postgres" in message
    assert "hunter22" not in message


def test_no_variable_answers_for_a_person_under_celery(sandbox):
    shop = sandbox.load("apps.shop")
    shop.charge(7)
    command = "celery -A apps.shop onceproof prune --older-than 0s"
    done = sandbox.run(*command.split(), env={"CELERY_ONCEPROOF_PRUNE_YES": "1"})
    assert (done.returncode, "Nothing was changed" in done.stderr) == (1, True)
    assert shop.once.operations.get("charge:7").args == [7]


def test_following_prints_each_event_as_it_comes_until_interrupted(sandbox):
    shop = sandbox.load("apps.shop")
    shop.once.enqueue(shop.charge.s(1))
    command = ["onceproof", "-A", "apps.shop", "events", "--follow", "--json"]
    env = sandbox.environment({"PYTHONUNBUFFERED": None})
    with subprocess.Popen(
        command,
        env=env,
        stdout=subprocess.PIPE,
        # A background job's children inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as follower:
        try:
            assert json.loads(follower.stdout.readline())["key"] == "charge:1"
            shop.once.enqueue(shop.charge.s(2))
            assert json.loads(follower.stdout.readline())["key"] == "charge:2"
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 0
