"""A small git repository with one bug, and the pipelines that work on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

_PRICES = """\
def total(cents, discount):
    return cents - discount
"""

_TESTS = """\
import unittest

from prices import total


class TotalTest(unittest.TestCase):
    def test_discount_is_taken_off(self):
        self.assertEqual(total(500, 200), 300)

    def test_total_is_never_negative(self):
        self.assertEqual(total(500, 700), 0)
"""


def create(folder: Path) -> Path:
    repository = folder / "shop"
    (repository / "tests").mkdir(parents=True)
    (repository / "prices.py").write_text(_PRICES)
    (repository / "tests" / "test_prices.py").write_text(_TESTS)
    git(repository, "init")
    git(repository, "checkout", "-b", "main")
    git(repository, "add", ".")
    git(repository, "commit", "--message=Add prices")
    return repository


def write_pipeline_file(folder: Path, *, sandbox: bool) -> Path:
    def script(*arguments: str) -> str:
        scripts = str(Path(__file__).with_name("commands.py"))
        return json.dumps([sys.executable, "-I", "-B", scripts, *arguments], ensure_ascii=False)

    path = folder / "onceproof.toml"
    tables = [
        f'[pipelines.{name}]\nrepo = "shop"\nbase = "main"\n'
        f"worker = {script(name)}\nverifier = {script('verify', '{report}')}\n"
        f"sandbox = {json.dumps(sandbox)}\n"
        for name in ("liar", "honest")
    ]
    path.write_text("\n".join(tables), encoding="utf-8")
    return path


def git(repository: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Onceproof demo", "-c", "user.email=demo@onceproof.invalid"]
    # The user's own settings may sign commits or run hooks.
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", *identity, *arguments]
    return subprocess.run(
        command, cwd=repository, env=env, capture_output=True, text=True, check=True
    ).stdout.strip()
