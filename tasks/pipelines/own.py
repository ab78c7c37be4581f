"""Gathers the running app's files and passwords, which its pipelines' commands must not get."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from celery import current_app

from ...config.pipeline_file import OWN_FOLDER
from ...config.settings import Settings
from ...jobs.pipelines.sandbox.own import Own, passwords_in

_NOT_THE_APP = frozenset({"celery", "onceproof", "__main__"})


def own_of(settings: Settings, pipeline_file: Path) -> Own:
    folders = [Path.cwd(), pipeline_file.absolute().parent]
    closed = [pipeline_file.absolute(), *(folder / OWN_FOLDER for folder in folders)]
    closed += [folder / ".env" for folder in folders if (folder / ".env").is_file()]
    closed += map(Path, filter(None, map(os.environ.get, ("PGPASSFILE", "PGSERVICEFILE"))))
    conf = current_app.conf
    addresses = [settings.database_url, settings.listen_url, settings.lease_url]
    addresses += [conf.broker_url, conf.result_backend]
    addresses.append(f"password='{os.environ.get('PGPASSWORD', '')}'")
    return Own(
        closed=tuple(map(str, closed)),
        private=tuple(map(str, (*folders, *sorted(set(_code_of(current_app)))))),
        passwords=tuple(sorted(set(passwords_in(map(str, addresses))))),
    )


def _code_of(app: Any) -> Iterator[Path]:
    main = str(app.main).partition(".")[0]
    names = {main, *(task.__module__.partition(".")[0] for task in list(app.tasks.values()))}
    for name in names - _NOT_THE_APP:
        if file := getattr(sys.modules.get(name), "__file__", None):
            path = Path(file).absolute()
            if not {"site-packages", "dist-packages"} & set(path.parts):
                yield from [path.parent] if name not in sys.stdlib_module_names else []
            # Another installed package with tasks is a library, which a verifier may need.
            elif name == main:
                yield path.parent if path.stem == "__init__" else path
