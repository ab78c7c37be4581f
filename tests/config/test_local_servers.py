import importlib.util
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import redis

from onceproof.config.errors import SetupError, Unavailable
from onceproof.config.local import conda, programs
from onceproof.config.local.ports import LOOPBACK, is_free
from onceproof.config.local.redis import LocalRedis
from onceproof.config.local.stack import kept_stack, running_variables
from support.programs import needs
from support.waiting import eventually

HOLD_A_STACK = """
import time
from onceproof.config.local.interrupts import termination_as_interrupt
from onceproof.config.local.stack import temporary_stack

with termination_as_interrupt(), temporary_stack() as stack:
    for server in (stack.postgres, stack.redis):
        cluster = (server.folder / "cluster").resolve()
        print(server.port, server.folder, cluster, sep=chr(0), flush=True)
    time.sleep(300)
"""


@pytest.fixture
def erase_later():
    folders = []
    yield folders
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def test_servers_refuse_anyone_without_the_password(postgres_server, redis_server):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(postgres_server.url, password="guess")
    stranger = redis.Redis.from_url(f"redis://{LOOPBACK}:{redis_server.port}")
    with stranger, pytest.raises(redis.RedisError, match=r"(?i)auth"):
        stranger.ping()


@needs("ps")
def test_other_users_can_read_no_password(postgres_server, redis_server):
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "args"], text=True)
    assert f"--port={postgres_server.port}" in listing
    for server in (postgres_server, redis_server):
        assert server.password not in listing
        assert server.folder.stat().st_mode & 0o066 == 0
        for path in server.folder.iterdir():
            assert path.stat().st_mode & 0o077 == 0, path
        assert server.password not in server.log_file.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_servers_end_with_the_process_that_started_them(number, erase_later):
    command = [sys.executable, "-P", "-c", HOLD_A_STACK]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:
        servers = [owner.stdout.readline().rstrip("\n").split("\0") for _ in range(2)]
        folders = [Path(folder) for _, *both in servers for folder in both]
        erase_later.extend(folders)
        ports = [int(port) for port, *_ in servers]
        assert not any(map(is_free, ports))
        owner.send_signal(number)
    eventually(lambda: all(map(is_free, ports)), "the servers to stop")
    if number != signal.SIGKILL:
        assert not any(folder.exists() for folder in folders)


def test_kept_stack_comes_back_with_its_data_and_urls(tmp_path, monkeypatch, erase_later):
    project = tmp_path / "it's my $pröject"
    project.mkdir()
    monkeypatch.chdir(project)
    with kept_stack() as first:
        erase_later.append((first.postgres.folder / "cluster").resolve())
        assert running_variables() == first.variables
        with pytest.raises(SetupError, match="already running"), kept_stack():
            pass
        with psycopg.connect(first.postgres.url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
        with redis.Redis.from_url(first.redis.url) as client:
            client.set("kept", 8)
        first.postgres.restart(crash=True)
    assert running_variables() == {}
    with kept_stack() as second:
        assert second.variables == first.variables
        with psycopg.connect(second.postgres.url) as connection:
            assert connection.execute("TABLE kept").fetchall() == [(7,)]
        with redis.Redis.from_url(second.redis.url) as client:
            assert client.get("kept") == b"8"


def test_kept_server_moves_when_its_port_is_taken(tmp_path, redis_server):
    (tmp_path / "access").write_text(f"{redis_server.port} secret")
    with LocalRedis(tmp_path) as server:
        assert server.port != redis_server.port
        assert server.password == "secret"


def test_damaged_access_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "access").write_text("nonsense")
    with pytest.raises(SetupError, match="access is damaged"):
        LocalRedis(tmp_path)
    assert (tmp_path / "access").read_text() == "nonsense"


def test_server_that_cannot_start_says_why_and_leaves_nothing():
    server = LocalRedis(settings={"no-such-setting": 1})
    with pytest.raises(Unavailable, match="no-such-setting"), server:
        pass
    assert not server.folder.exists()


def test_missing_server_without_the_installer_names_both_ways_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(conda, "_cache", lambda: tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"no usable redis-server.*package manager.*py-rattler"):
        programs.redis_program.__wrapped__()
