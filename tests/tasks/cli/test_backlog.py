"""Terms, `todos import` and `pipelines check`, with no worker running."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from onceproof import InvalidCall, NotFound
from support.backlogs import Backlog
from support.commands import Commands
from support.todos import everything_stored

CLEAN = (
    "key,title,body,must_pass,after\n"
    'N-b,"Round, then add","Größe\nline two","t/a.py::x[1,2], t/b.py",N-a\n'
    'N-a,Add tax,,"Cart totals, with tax",\n'
)
SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,,\r\n",
    "titled": "Backlog,,,,\n,,,,\n"
    + CLEAN.replace("title,body,must_pass", "Title, Body,Must pass"),
    "semicolons": (
        "sep=;\nkey;title;body;must_pass;after;\n"
        'N-b;Round, then add;"Größe\nline two";"t/a.py::x[1,2]\nt/b.py";N-a;\n'
        "N-a;Add tax;;Cart totals, with tax;;\n"
    ),
    "jsonl": (
        "// From the tracker\n"
        '{"key": "N-b", "title": "Round, then add", "body": "Größe\\nline two", "after": "N-a",\n'
        '    "must_pass": ["t/a.py::x[1,2]", "t/b.py"]}\r\n\r\n'
        '{"key": "N-a", "title": "Add tax", "must_pass": "Cart totals, with tax", "base": null}'
    ),
}


@pytest.fixture(scope="module")
def backlog(module_sandbox):
    broken = {"setup": [["sh", "-c", "echo No compiler; exit 2"]]}
    return Backlog(module_sandbox, fix={"land": True}, broken=broken)


@pytest.fixture
def load(backlog, tmp_path):
    def load(text, status=0):
        (tmp_path / "backlog").write_bytes(text.encode())
        words = ("todos", "import", tmp_path / "backlog", "--pipeline", "fix")
        return Commands(backlog.app)(*words, status=status).output

    return load


@pytest.mark.parametrize("form", SAVED)
def test_a_backlog_reads_the_same_however_it_was_saved_and_is_added_once(backlog, load, form):
    text = SAVED[form].replace("N-", f"{form}-")
    assert "Added 2 todos." in load(text)
    assert "Added 0 todos, and found 2 added before." in load(CLEAN.replace("N-", f"{form}-"))
    second, first = backlog.once.todos.list(limit=2)
    assert (first.title, first.must_pass) == ("Add tax", ["Cart totals, with tax"])
    assert (second.title, second.body) == ("Round, then add", "Größe\nline two")
    assert second.must_pass == ["t/a.py::x[1,2]", "t/b.py"]
    assert (second.after, second.state, second.waits_for) == ([first.key], "open", first.key)


def test_rows_without_keys_are_added_once_with_the_hidden_tests_that_they_name(
    backlog, load, tmp_path
):
    (tmp_path / "test_tax.py").write_text("assert tax")
    text = "title\thidden_tests\nKeyless\ttest_tax.py\n"
    assert "Added 1 todo." in load(text)
    assert "Added 0 todos" in load(text)
    assert backlog.once.todos.list(limit=1)[0].hidden_tests == ["test_tax.py"]
    (tmp_path / "test_tax.py").write_text("assert True")
    assert "terms cannot change" in load(text, status=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("key,title,after\nk,Good,\nb,B,c\nc,C,b\n", "Line 4: `after` has a cycle: b → c → b"),
        ('key,title,after\nk,"Two\nlines",\nb,B,nope\n', "Line 4: `after` names 'nope'"),
        ("key,title\nk,Good\nk,Again\n", "Line 3: Line 2 is the same todo"),
        ("key,title\nk,Good\nb,Round, then add\n", "Line 3: Column 3 has no name"),
        ('key,title\nk,Good\nb,"Open\nc,C\n', "Line 3: Its quotes do not pair up"),
        ("key,title\nk,Good\nb,\n", "Line 3: It has no title"),
        ("key,title,must_pas\nk,Good,\n", "did you mean 'must_pass'?"),
        ("key,title,proof\nk,Good,check\n", "Line 2: 'check' is no proof"),
        ("key,title,pipeline\nk,Good,fox\n", "Line 2: There is no pipeline 'fox'"),
        ("key,title,hidden_tests\nk,Good,../x\n", "Line 2: The hidden test '../x' leaves"),
        ('{"title": "Good"}\n\n{"title": "Cut', "Line 3: It is not JSON"),
        ('{"title": "Good"}\n{"title": "B", "params": 3}', "Line 2: `params` must be a dict"),
        ("title\n", "has no todo"),
    ],
)
def test_a_wrong_row_is_refused_with_its_line_and_nothing_is_added(backlog, load, text, words):
    before = backlog.once.todos.list()
    assert words in load(text, status=1)
    assert backlog.once.todos.list() == before


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        *(
            ({"hidden_tests": {path: "x"}}, "leaves the tree")
            for path in ("/a", "a/../../b", "..\\a")
        ),
        *(({"hidden_tests": {path: "x"}}, "inside .git") for path in (".git/config", "a/.GIT/b")),
        ({"hidden_tests": {"tests/": "x"}}, "'tests/' is not the name of a file"),
        ({"hidden_tests": {"a": "x", "a/b": "x"}}, "'a' is also the folder"),
        ({"hidden_tests": {"a": b"x"}}, "'a' must be text"),
        ({"after": ["bad"]}, "cycle: bad → bad"),
        ({"after": ["absent"]}, "'absent', and no todo has that key"),
        ({"base": "--force"}, "`base` must be"),
    ],
)
def test_bad_terms_are_refused_by_name(backlog, terms, words):
    with pytest.raises((InvalidCall, NotFound), match=words):
        backlog.add("bad", "fix", **terms)
    assert backlog.once.todos.get("bad") is None


def test_the_command_records_terms_and_shows_all_but_the_hidden_text(backlog, tmp_path):
    (tmp_path / "mine.py").write_text("assert the_hidden_truth")
    cli = Commands(backlog.app)
    backlog.add("earlier", "fix")
    cli(
        f"todos add Later --pipeline fix --key later --hidden-test tests/t.py={tmp_path}/mine.py "
        "--after earlier --base next --proof checks"
    )
    todo, shown = cli.json("todos show later"), cli("todos show later").output
    terms = [todo[name] for name in ("hidden_tests", "after", "base", "proof", "waits_for")]
    assert terms == [["tests/t.py"], ["earlier"], "next", "checks", "earlier"]
    assert "tests/t.py" in shown
    assert "the_hidden_truth" not in shown + json.dumps(cli.json("todos list"))
    assert everything_stored(backlog.sandbox).count("the_hidden_truth") == 1


@pytest.mark.parametrize(
    "change",
    [
        *(f"{name} = 'other'" for name in ("title", "pipeline", "request", "rejudging")),
        *(f"{name} = NULL" for name in ("terms", "hidden_tests")),
        "predecessors = ARRAY['other']",
        "request = 'other', erased_at = now()",
    ],
)
def test_postgres_refuses_any_change_to_a_todos_terms(backlog, change):
    backlog.add("fixed", "fix", hidden_tests={"tests/a": "true"}, must_pass=["tests/a"])
    with pytest.raises(psycopg.errors.CheckViolation, match="terms cannot change"):
        backlog.sandbox.sql(f"UPDATE {{schema}}.todos SET {change} WHERE key = 'fixed'")


def test_check_says_what_a_todo_would_meet_and_changes_nothing(backlog):
    cli, tip = Commands(backlog.app), backlog.push("main", "tests/old", "false\n")
    before = backlog.once.todos.list()
    found = cli.json("pipelines check fix")
    assert (found["commit"], found["lands_on"], found["ok"]) == (tip, "main", True)
    assert (found["passed"], found["failing"]) == (2, ["tests/old"])
    assert "No compiler" in cli("pipelines check broken", status=1).output
    assert "did you mean 'fix'" in cli("pipelines check fox", status=2).output
    assert backlog.once.todos.list() == before


def test_check_needs_no_database(backlog):
    env = {name: os.environ[name] for name in ("PATH", "HOME")}
    command = [Path(sys.executable).with_name("onceproof"), "pipelines", "check", "fix"]
    said = subprocess.check_output(command, cwd=backlog.sandbox.folder, env=env, text=True)
    assert "fix is ready for todos" in said


def test_a_file_in_the_wrong_form_or_place_is_refused_with_the_fix(backlog, load, tmp_path):
    assert 'choose "CSV UTF-8"' in load("PK\x03\x04\x14\x00", status=2)
    line = f"todos add Tax --pipeline fix --hidden-test {tmp_path}/backlog"
    assert "write PATH=FILE" in Commands(backlog.app)(line, status=1).output
