"""Programs that some tests need and a machine may lack."""

import os
import shutil

import pytest

needs = pytest.mark.needs


def program(name):
    """Its path, or None. Servers live in sbin, which is not on an ordinary user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")


def missing(*names, root=False):
    absent = [name for name in names if not program(name)]
    return [*absent, "root"] if root and os.geteuid() != 0 else absent
