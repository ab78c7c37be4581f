"""A typed application needs no name that is private."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.pages import ROOT

SOURCE = ["tasks", "jobs", "models", "config", "py.typed", "__init__.py", "testing.py"]


def test_an_application_passes_strict_mypy(tmp_path):
    # mypy cannot follow an editable install, and takes what is on PYTHONPATH for installed.
    (package := tmp_path / "installed" / "onceproof").mkdir(parents=True)
    for name in SOURCE:
        (package / name).symlink_to(ROOT / name)
    program = shutil.copy(Path(__file__).with_name("typed_shop.py"), tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--config-file=", program],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
