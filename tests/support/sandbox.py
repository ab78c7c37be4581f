"""One installation of Onceproof, apart from every other test's."""

import importlib.util
import itertools
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import celery._state
import psycopg
import redis

from onceproof.config.local.child import Child
from support.ledger import Ledger
from support.proxy import Proxy
from support.worker import Worker

TESTS = Path(__file__).parent.parent
REDIS_DATABASES = 1024
LEASE_TTL = 3

_redis_numbers = itertools.cycle(range(REDIS_DATABASES))


class Sandbox:
    """Its own database, schema name, Redis database, folder and ledger, and what runs on them."""

    open = []  # noqa: RUF012 - for the failure report

    def __init__(self, postgres, redis_server, folder, env=None):
        self.postgres_server, self.redis_server, self.folder = postgres, redis_server, folder
        self.schema = f"once_{secrets.token_hex(4)}"
        self._database = f"db_{self.schema}"
        self.database_url = f"{postgres.url.rpartition('/')[0]}/{self._database}"
        self.redis_url = redis_server.database_url(next(_redis_numbers))
        self.redis = redis.Redis.from_url(self.redis_url)
        (folder / "ledger").mkdir()
        self.ledger = Ledger(folder / "ledger")
        self.env = {
            "ONCEPROOF_DATABASE_URL": self.database_url,
            "ONCEPROOF_SCHEMA": self.schema,
            "ONCEPROOF_LEASE_TTL": str(LEASE_TTL),
            "CELERY_BROKER_URL": self.redis_url,
            "CELERY_RESULT_BACKEND": self.redis_url,
            "LEDGER_FOLDER": str(self.ledger.folder),
            **(env or {}),
        }
        self.children = []
        self._loaded = {}
        self._cleanup = ExitStack()

    def __enter__(self):
        _execute(self.postgres_server.url, f"CREATE DATABASE {self._database}")
        Sandbox.open.append(self)
        return self

    def __exit__(self, *_):
        Sandbox.open.remove(self)
        for child in self.children:
            child.kill()
        self._cleanup.close()
        # A fault test may leave its private servers down or read-only.
        with suppress(psycopg.Error):
            _execute(self.postgres_server.url, f"DROP DATABASE {self._database} WITH (FORCE)")
        with self.redis, suppress(redis.RedisError):
            if self.redis_server.running:
                self.redis.flushdb()

    def environment(self, env=None):
        """Everything a child process gets. A value of None takes a variable out."""
        merged = {
            **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(TESTS), str(self.folder)]),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",
            **self.env,
            **(env or {}),
        }
        return {name: str(value) for name, value in merged.items() if value is not None}

    def load(self, module, *, migrate=True):
        """This sandbox's own copy of an app's module, in this process, with its tables made."""
        if module not in self._loaded:
            self._loaded[module] = self._import_afresh(module)
        loaded = self._loaded[module]
        loaded.app.set_current()
        if migrate and hasattr(loaded, "once"):
            loaded.once.migrate()
        return loaded

    def worker(
        self,
        module,
        *,
        pool="solo",
        concurrency=1,
        args=(),
        env=None,
        prefix=(),
        wait=True,
        is_stock=False,
    ):
        worker = Worker(
            f"worker{len(self.children) + 1}",
            module,
            folder=self.folder,
            env=self.environment(env),
            pool=pool,
            concurrency=concurrency,
            args=args,
            prefix=prefix,
            is_stock=is_stock,
        )
        self.children.append(worker)
        return worker.wait_ready() if wait else worker

    def workers(self, count, module, **options):
        started = [self.worker(module, wait=False, **options) for _ in range(count)]
        return [worker.wait_ready() for worker in started]

    def spawn(self, *command, env=None, **options):
        """Any other background program, such as Flower or beat."""
        name = f"process{len(self.children) + 1}"
        log = self.folder / f"{name}.log"
        child = Child(name, command, log=log, cwd=self.folder, env=self.environment(env), **options)
        self.children.append(child)
        return child

    def run(self, *command, env=None, input="", timeout=120):  # noqa: A002
        """Run a program to its end. `python`, `celery` and `onceproof` are the virtualenv's."""
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )

    def sql(self, statement, parameters=None):
        """Commit one statement and return its rows. `{schema}` stands for Onceproof's schema."""
        return _execute(self.database_url, statement.replace("{schema}", self.schema), parameters)

    def proxy(self, url):
        """A proxy in front of this URL's server. Give its `url` to whoever should suffer."""
        return self._cleanup.enter_context(Proxy(url))

    def _import_afresh(self, name):
        spec = importlib.util.find_spec(name)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Celery hands every task to every later app, where it would shadow its own fresh copy.
        finalizers = mock.patch.object(
            celery._state, "_on_app_finalizers", set(celery._state._on_app_finalizers)
        )
        with mock.patch.dict(os.environ, self.environment(), clear=True), finalizers:
            spec.loader.exec_module(module)
            _pin_settings(module.app.conf)
            module.app.finalize()
        self._cleanup.callback(module.app.close)
        return module


def _pin_settings(conf):
    # Settings are read from the environment late, when it is no longer this sandbox's.
    conf.update(broker_url=conf.broker_url, result_backend=conf.result_backend)
    for name, value in os.environ.items():
        if name.startswith("ONCEPROOF_") and name.lower() not in conf:
            conf[name.lower()] = value


def _execute(url, statement, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []
