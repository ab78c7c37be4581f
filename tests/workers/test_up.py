"""`onceproof up`, as a newcomer runs it: in a folder, with no server and no variable set."""

import json
import re
import shutil
import signal
from urllib.parse import urlsplit

import httpx
import pytest

from onceproof.config.local.ports import free_port, is_free
from onceproof.tasks.demo import repository
from support.programs import can_sandbox
from support.waiting import eventually

APP = """
from celery import Celery
from onceproof import Onceproof
from support.ledger import Ledger

app = Celery("myapp", broker="memory://")
once = Onceproof(app{settings})
ledger = Ledger()

@once.task(key="greet:{{name}}", queue="greetings")
def greet(name):
    ledger.checkpoint(name)
    ledger.record(name)
    return "hello " + name
"""


@pytest.fixture
def project(sandbox):
    sandbox.env = {"LEDGER_FOLDER": sandbox.env["LEDGER_FOLDER"]}
    yield sandbox
    for child in sandbox.children:
        child.stop()
    # Under root, the database may lie outside the folder.
    shutil.rmtree((sandbox.folder / ".onceproof/local/postgres/cluster").resolve(), True)


def start(project, *app):
    up = project.spawn("onceproof", *app, "up", f"--flower-port={free_port()}", "--concurrency=2")
    up.wait_until(lambda: ".onceproof/local/env" in up.output())
    return up, dict(re.findall(r"^  (Flower|Postgres|Redis) +(\S+)", up.output(), re.MULTILINE))


def login_of(up):
    return re.search(r"Login +(\S+), with the password (\w+)", up.output()).groups()


def python(project, code):
    done = project.run("sh", "-c", '. .onceproof/local/env && python -c "$1"', "sh", code)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_app_is_served_stopped_warmly_and_finds_its_data_again(project):
    (project.folder / "myapp.py").write_text(APP.format(settings=""))
    up, urls = start(project, "-A", "myapp")
    login = login_of(up)
    assert httpx.get(urls["Flower"], trust_env=False).status_code == 401
    page = httpx.get(f"{urls['Flower']}/reviews", auth=login, trust_env=False)
    assert (page.status_code, "no authentication" in page.text) == (200, False)
    assert (project.folder / ".onceproof/local/flower-login").stat().st_mode & 0o777 == 0o600
    assert login[1] not in project.run("ps", "-eww", "-o", "args").stdout
    second = project.run("onceproof", "-A", "myapp", "up")
    assert (second.returncode, "already running" in second.stderr) == (1, True)

    with project.ledger.hold("world") as gate:
        python(project, "import myapp; myapp.greet.delay('world')")
        gate.wait_for_arrival()
        up.signal_leader(signal.SIGINT)
        eventually(lambda: "Stopping" in up.output())
    eventually(lambda: not up.running, "up to end")
    assert up.exit_status == 0
    assert all(is_free(urlsplit(url).port) for url in urls.values())
    variables = (project.folder / ".onceproof/local/env").read_text()
    passwords = re.findall(r":(\w+)@", variables)
    assert len(passwords) == 3
    assert not any(password in up.output() for password in passwords)

    restarted, again = start(project, "-A", "myapp")
    assert login_of(restarted) == login
    assert (again["Postgres"], again["Redis"]) == (urls["Postgres"], urls["Redis"])
    answer = python(project, "import myapp; print(myapp.greet.delay('world').get(timeout=60))")
    assert (answer, project.ledger.count("world")) == ("hello world", 1)


def test_pipeline_file_is_served_without_an_app(project):
    repository.create(project.folder)
    repository.write_pipeline_file(project.folder, sandbox=can_sandbox())
    start(project)
    added = project.run(
        "onceproof", "todos", "add", "Fix", "--pipeline=honest", "--key=k", "--wait"
    )
    assert added.returncode == 0, added.stdout + added.stderr
    shown = project.run("onceproof", "todos", "show", "k", "--json")
    assert json.loads(shown.stdout)["state"] == "done"


def test_app_with_a_database_of_its_own_is_refused_and_that_database_untouched(project):
    settings = f", database_url={project.database_url!r}"
    (project.folder / "myapp.py").write_text(APP.format(settings=settings))
    done = project.run("onceproof", "-A", "myapp", "up")
    assert done.returncode == 1
    assert "Leave database_url unset" in done.stderr
    assert project.postgres_server.password not in done.stdout + done.stderr
    assert project.sql("SELECT 1 FROM pg_namespace WHERE nspname = 'onceproof'") == []


@pytest.mark.parametrize(
    ("app", "file", "status", "complaint"),
    [
        ([], None, 1, "no onceproof.toml here"),
        ([], "[pipelines.fix]\nwroker = []", 1, "did you mean 'worker'?"),
        (["-A", "mypap"], None, 2, "'mypap' cannot be loaded"),
    ],
)
def test_nothing_is_created_when_there_is_nothing_to_serve(project, app, file, status, complaint):
    if file:
        (project.folder / "onceproof.toml").write_text(file)
    done = project.run("onceproof", *app, "up")
    assert done.returncode == status
    assert complaint in done.stderr
    assert not (project.folder / ".onceproof").exists()
