"""Calls into a module in another process, since one process cannot import two releases."""

import dataclasses
import enum
import importlib
import operator
import os
import sys
from collections.abc import Mapping
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace

from celery.result import AsyncResult

from support.waiting import PATIENCE


class Remote:
    """`remote.once.operations.get(key)` makes that call over there, and returns it `plain`."""

    def __init__(self, connection, path=()):
        self._connection, self._path = connection, path

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Remote(self._connection, (*self._path, name))

    def __call__(self, *args, **kwargs):
        name = ".".join(self._path)
        self._connection.send((name, args, kwargs))
        assert self._connection.poll(2 * PATIENCE), f"{name} has not returned"
        value, error = self._connection.recv()
        if error:
            raise error
        return value


def plain(value):
    """The same fields, without the classes, whose modules differ between releases."""
    if isinstance(value, AsyncResult):
        return SimpleNamespace(id=value.id)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return SimpleNamespace(**{n: plain(getattr(value, n)) for n in names if n[0] != "_"})
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def serve(module, address):
    with Listener(("127.0.0.1", 0), authkey=os.environ["REMOTE_SECRET"].encode()) as listener:
        draft = address.with_suffix(".draft")
        draft.write_text(str(listener.address[1]))
        draft.replace(address)
        connection = listener.accept()
    while True:
        name, args, kwargs = connection.recv()
        try:
            answer = plain(operator.attrgetter(name)(module)(*args, **kwargs)), None
        except Exception as error:
            answer = None, error
        module.code_name()
        connection.send(answer)


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), Path(sys.argv[2]))
