import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def copy_example(module_sandbox):
    """Copies an example into the sandbox's folder, as a user would, and makes it importable."""

    def copy(name):
        source = EXAMPLES / name
        if source.is_dir():
            shutil.copytree(source, module_sandbox.folder, dirs_exist_ok=True)
        else:
            shutil.copy(source, module_sandbox.folder)
        patch.syspath_prepend(module_sandbox.folder)
        return module_sandbox

    with pytest.MonkeyPatch.context() as patch:
        yield copy
