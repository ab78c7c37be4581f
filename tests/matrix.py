"""Runs the tests that depend on versions, on other Pythons and with older libraries."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Cell(NamedTuple):
    python: str
    versions: tuple[str, ...] = ()  # without any, those of constraints.txt


CELLS = {
    "oldest": Cell("3.11", tuple(each.replace(">=", "==") for each in PROJECT["dependencies"])),
    "celery-5.5": Cell("3.12", ("celery[redis]==5.5.3", "django==5.2.*")),
    "celery-5.6": Cell("3.13", ("celery[redis]==5.6.3", "kombu==5.6.*")),
    "newest": Cell("3.13"),
}
OLDEST_DJANGO = "django==4.2.*"
TOOLS = (
    *("asyncpg", "django", "fakeredis[lua]", "greenlet", "hypothesis", "msgpack"),
    *("psycopg2-binary", "pytest", "pytest-django", "pytest-timeout"),
)
SHOWN = ("celery", "kombu", "redis", "sqlalchemy", "psycopg", "pydantic", "django")

QUICK = ("tests/adopting/test_options_in_workers.py", "tests/workers/test_endings.py")
FULL = (
    *QUICK,
    "tests/adopting/test_django.py",
    "tests/adopting/test_options.py",
    "tests/adopting/test_sessions.py",
    "tests/tasks/test_annotations.py",
    "tests/tasks/test_inline.py",
    "tests/tasks/testing/test_drain.py",
    "tests/workers/test_duplicates.py",
    "tests/workers/pipelines/test_python_pipelines.py",
)


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    installed = sorted(pyenv.glob(f"versions/{version}.*/bin/python"))
    for python in filter(None, [shutil.which(f"python{version}"), *installed]):
        if subprocess.call([python, "-c", ""], stderr=subprocess.DEVNULL) == 0:
            return python
    return None


def prepare(name, cell, python):
    venv = Path(sys.prefix) / "matrix" / name
    wanted = [*cell.versions, *([OLDEST_DJANGO] if name == "oldest" else [])]
    steps = (
        ["venv", "--allow-existing", "--python", python, venv],
        ["pip", "install", "--python", venv, "--compile-bytecode", "--editable", ".", *TOOLS]
        + (wanted or ["--constraint", "constraints.txt"]),
    )
    for step in steps:
        subprocess.run(["uv", "--quiet", *step], cwd=ROOT, check=True)
    return venv / "bin" / "python"


def versions(python):
    script = (
        "import platform, sys; from importlib.metadata import version;"
        "print('Python', platform.python_version(), *(f'{n} {version(n)}' for n in sys.argv[1:]))"
    )
    return subprocess.check_output([python, "-I", "-c", script, *SHOWN], text=True).strip()


def run(name, tests):
    """Whether the cell passed, and what it was."""
    cell = CELLS[name]
    if not (base := interpreter(cell.python)):
        return False, f"needs python{cell.python} on PATH or in pyenv"
    try:
        python = prepare(name, cell, base)
    except subprocess.CalledProcessError:
        return False, "its packages could not be installed"
    return subprocess.call([python, "-P", "-m", "pytest", *tests], cwd=ROOT) == 0, versions(python)


def main():
    parser = argparse.ArgumentParser(prog="./dev matrix", description=__doc__)
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"any of: {', '.join(CELLS)}")
    parser.add_argument("--quick", action="store_true", help="only the tests that CI has time for")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, help="other arguments for pytest")
    given = parser.parse_args()
    if unknown := set(given.cells) - CELLS.keys():
        parser.error(
            f"there is no cell {', '.join(sorted(unknown))}. Choose from {', '.join(CELLS)}"
        )
    tests = given.tests or ["-q", *(QUICK if given.quick else FULL)]
    results = {name: run(name, tests) for name in given.cells or CELLS}
    for name, (passed, what) in results.items():
        print(f"{name:12} {'passed' if passed else 'FAILED'}  {what}")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
