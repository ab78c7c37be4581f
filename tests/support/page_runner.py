"""Runs one page's Python and SQL, in a sandbox: `python -m support.page_runner PAGE`."""

import ast
import asyncio
import atexit
import inspect
import os
import re
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import psycopg
from celery import Celery
from celery.contrib.testing.worker import start_worker

from support.pages import ROOT, Page
from support.waiting import PATIENCE

PRELUDES = ROOT / "tests" / "docs" / "preludes"
DATABASE_URL = os.environ["ONCEPROOF_DATABASE_URL"]
REDIS_URL = os.environ["CELERY_BROKER_URL"]
_OUR_ADDRESSES = {(url.hostname, url.port) for url in map(urlsplit, (DATABASE_URL, REDIS_URL))}

# A worker starts with the first statement that may wait for one, so the app is whole by then.
_MAY_WAIT = re.compile(r"\.wait\(|\.get\((timeout\b|\))|\bsleep\(|\beventually\(")


class OurServers(ast.NodeTransformer):
    def visit_Constant(self, node):
        if isinstance(node.value, str):
            if scheme := re.match(r"postgres(ql)?(\+\w+)?://(?=.)", node.value):
                node.value = scheme[0] + DATABASE_URL.partition("://")[2]
            elif re.match(r"(rediss?|sentinel|(py)?amqps?)://.", node.value):
                node.value = REDIS_URL
        return node


class Reader:
    """Types a page into one module, statement by statement."""

    def __init__(self):
        self.module = sys.modules["shop"] = ModuleType("shop")
        self.module.__file__ = str(Path("shop.py").absolute())
        self._names = vars(self.module)
        self._loop = asyncio.new_event_loop()
        self._serving = ExitStack()
        self._worker = self._app = None

    def run_python(self, code, path, first_line=1):
        tree = OurServers().visit(ast.parse("\n" * (first_line - 1) + code, str(path)))
        for statement in tree.body:
            self._prepare_for(statement)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            compiled = compile(ast.Module([statement], []), str(path), "exec", flags)
            if inspect.iscoroutine(outcome := eval(compiled, self._names)):  # noqa: S307
                self._loop.run_until_complete(outcome)

    def run_tests(self):
        if not any(re.match("test_|Test[A-Z](?!ase$|lient$)", name) for name in self._names):
            return 0
        import pytest

        self._serving.close()
        self._names["__all__"] = [name for name in self._names if not name.startswith("_")]
        Path("test_page.py").write_text("from shop import *\n")
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return pytest.main(["--tb=short", "-p", "onceproof.tasks.testing.plugin", "test_page.py"])

    def _prepare_for(self, statement):
        app = getattr(self._names.get("once"), "app", None)
        if app is not self._app:
            self._serving.close()
            if self._app:
                self._app.close()
            self._worker, self._app = None, app
        if self._names.get("app") is app and ast.unparse(statement).startswith("once = Once"):
            self._names["app"] = Celery("shop")  # an app takes only one Onceproof
        if app and isinstance(statement, ast.FunctionDef) and statement.name in self._names:
            # Celery keeps the first task of a name, and the page means the later one.
            app.tasks.pop(f"shop.{statement.name}", None)
        if self._worker:
            self._worker.consumer.update_strategies()
        elif app and _MAY_WAIT.search(ast.unparse(statement)) and not _is_test(statement):
            self._names["once"].migrate()
            self._worker = self._serving.enter_context(
                start_worker(app, perform_ping_check=False, shutdown_timeout=PATIENCE)
            )
            self._serving.callback(self._worker.onceproof.stop, self._worker)


def _is_test(statement):
    return getattr(statement, "name", "").lower().startswith("test")


def _refuse_other_servers(event, details):
    """A page may reach the sandbox, and any server whose port it has chosen itself."""
    if event == "socket.bind":
        _OUR_ADDRESSES.add(details[1])
    elif event == "socket.connect" and details[1] not in _OUR_ADDRESSES:
        raise AssertionError(f"The page connects to {details[1]}. Give it a stand-in.")


def main(path):
    sys.addaudithook(_refuse_other_servers)
    page, reader = Page(path), Reader()
    for name in ("every_page", path.stem.lower().replace("-", "_")):
        prelude = PRELUDES / f"{name}.py"
        if prelude.exists():
            reader.run_python(prelude.read_text(), prelude)
    for block in page.program:
        if block.language == "python":
            reader.run_python(block.code, path, block.line)
        else:
            with psycopg.connect(DATABASE_URL, autocommit=True) as connection:
                connection.execute(block.code)
    return reader.run_tests()


if __name__ == "__main__":
    try:
        status = main(Path(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(status)  # a worker would take seconds to stop
