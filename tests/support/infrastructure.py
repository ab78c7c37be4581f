"""Other servers that an application may have. Each runs on loopback, and ends with its sandbox."""

import os
import shutil
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from onceproof.config.local.account import Account
from onceproof.config.local.ports import LOOPBACK, free_port
from support.programs import program


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def folder_for_servers():
    """pytest's own folders are closed to the account that servers run under."""
    folder = Path(tempfile.mkdtemp(prefix="onceproof-"))
    try:
        Account.unprivileged().own(folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def pgbouncer(sandbox):
    """In transaction mode, with so few connections that clients must share them. Gives its URL."""
    postgres, port = sandbox.postgres_server, free_port()
    with folder_for_servers() as folder:
        (folder / "users").write_text(f'"postgres" "{postgres.password}"\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host={LOOPBACK} port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {folder / 'users'}\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        child = sandbox.spawn(program("pgbouncer"), folder / "ini", account=Account.unprivileged())
        try:
            child.wait_until(lambda: listens(port))
            yield sandbox.database_url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            child.kill()


class RabbitMQ:
    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._port, names_port = free_port(), free_port()
        self.url = f"amqp://guest:guest@{LOOPBACK}:{self._port}//"
        folder = sandbox.folder / "rabbitmq"
        folder.mkdir()
        self._env = {
            "HOME": folder,
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": names_port,
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": LOOPBACK,
            "RABBITMQ_NODE_PORT": self._port,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_CONF_ENV_FILE": folder / "none",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        # Erlang would start this by itself, as a daemon that outlives the test.
        names = sandbox.spawn(program("epmd"), env=self._env)
        names.wait_until(lambda: listens(names_port))

    def start(self):
        # What Debian puts on PATH only runs the machine's own node.
        script = "/usr/lib/rabbitmq/bin/rabbitmq-server"
        script = script if os.access(script, os.X_OK) else program("rabbitmq-server")
        self._child = self._sandbox.spawn(script, env=self._env)
        self._child.wait_until(lambda: listens(self._port), timeout=240)
        return self


def redis_like(sandbox, *settings, name="redis-server", sentinel=False, port_setting="port"):
    """Gives the process and its port."""
    port = free_port()
    file = sandbox.folder / f"{port}.conf"
    file.write_text("\n".join([f"bind {LOOPBACK}", "port 0", f"{port_setting} {port}", *settings]))
    mode = ["--sentinel"] if sentinel else ["--save", "", "--dbfilename", f"{port}.rdb"]
    child = sandbox.spawn(program(name), file, *mode)
    child.wait_until(lambda: listens(port))
    return child, port
