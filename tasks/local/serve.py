"""Runs the servers, the migration, a worker and Flower, until interrupted."""

import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import click
from kombu.utils.url import maybe_sanitize_url

from ...config.errors import SetupError, Unavailable
from ...config.local.child import Child
from ...config.local.flower_login import Login, kept_login
from ...config.local.ports import LOOPBACK, free_port, is_free
from ...config.local.private_file import write_private
from ...config.local.stack import KEPT_FOLDER, VARIABLES_FILE, Stack, kept_stack
from ..cli.target import Target
from . import user_app

FLOWER_PORT = 5555
LOGIN_FILE = KEPT_FOLDER / "flower-login"
_POLL_SECONDS = 0.1


def serve(
    target: Target, app_name: str | None, flower_port: int | None, worker_options: Sequence[str]
) -> None:
    user_app.check_exists(target, app_name)
    if flower_port and not is_free(flower_port):
        raise SetupError(f"Port {flower_port} is taken. Give --flower-port another.")
    with kept_stack() as stack, ExitStack() as cleanup:
        user_app.point_at(stack, target)
        queues = ",".join(user_app.queues(target))
        target.runtime.migrate()

        name = app_name or target.app.main
        port = flower_port or free_port(FLOWER_PORT)
        login = kept_login(LOGIN_FILE)
        # Not as an option: any user can read a command line.
        private = {**os.environ, "FLOWER_BASIC_AUTH": f"{login.user}:{login.password}"}
        flower = _celery(name, "flower", f"--address={LOOPBACK}", f"--port={port}", env=private)
        cleanup.callback(flower.kill)
        # Of an option that is given twice, the last one counts.
        defaults = ["--loglevel=INFO", "--task-events", "--without-mingle", f"--queues={queues}"]
        worker = _celery(name, "worker", *defaults, *worker_options)
        cleanup.callback(worker.kill)
        log = _Follower(worker)
        try:
            worker.wait_until(lambda: _answers_ping(target.app))
            flower.wait_until(lambda: _is_listening(port))
            log.echo_news()
            _announce(stack, port, login, app_name)
            _watch(log, [stack.postgres.child, stack.redis.child, worker, flower])
        finally:
            # Without its servers, a job could wait for ever to record its end.
            if worker.running and stack.postgres.running and stack.redis.running:
                _stop_warmly(worker, log)


class _Follower:
    def __init__(self, child: Child) -> None:
        self._log = child.log
        self._position = 0

    def echo_news(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._position)
            news = log.read()
        self._position += len(news)
        click.echo(news, nl=False)


def _celery(
    app_name: str, command: str, *options: str, env: Mapping[str, str] | None = None
) -> Child:
    log = KEPT_FOLDER / f"{command}.log"
    write_private(log, "")
    return Child(
        f"`celery {command}`",
        [sys.executable, "-P", "-u", "-m", "celery", f"--app={app_name}", command, *options],
        log=log,
        env=env,
    )


def _answers_ping(app: Any) -> bool:
    return not app.conf.worker_enable_remote_control or bool(app.control.ping(timeout=0.5, limit=1))


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _announce(stack: Stack, flower_port: int, login: Login, app_name: str | None) -> None:
    example = f"-A {app_name} status" if app_name else 'todos add "A title" --pipeline NAME --wait'
    click.secho("\nOnceproof is up. Ctrl-C stops it, and the data is kept.\n", bold=True)
    click.echo(
        f"  Flower    http://{LOOPBACK}:{flower_port}/onceproof\n"
        f"  Login     {login.user}, with the password {login.password}\n"
        f"  Postgres  {maybe_sanitize_url(stack.postgres.url)}\n"
        f"  Redis     {maybe_sanitize_url(stack.redis.url)}\n\n"
        "In another terminal, in this folder:\n\n"
        f"  onceproof {example}\n"
        f"  . {VARIABLES_FILE}    # the full URLs, for your own programs and for `celery`\n"
    )


def _watch(log: _Follower, children: Sequence[Child | None]) -> None:
    while True:
        log.echo_news()
        for child in children:
            if child and not child.running:
                raise Unavailable(
                    f"{child.name} has stopped. {child.log} ends:\n{child.last_words()}"
                )
        time.sleep(_POLL_SECONDS)


def _stop_warmly(worker: Child, log: _Follower) -> None:
    worker.signal_leader(signal.SIGTERM)
    click.echo("\nStopping when the running jobs have ended. Ctrl-C again kills them.")
    while worker.running:
        time.sleep(_POLL_SECONDS)
        log.echo_news()
