"""Programs that some tests need and a machine may lack."""

import functools
import os
import shutil

import pytest

from onceproof.config.errors import SetupError
from onceproof.config.local import bubblewrap

needs = pytest.mark.needs


def program(name):
    """Its path, or None. Servers live in sbin, which is not on an ordinary user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")


@functools.cache
def can_sandbox():
    """Whether bubblewrap is installed, and the kernel lets it work. Tests download nothing."""
    try:
        return bool(shutil.which("bwrap") and bubblewrap.program())
    except SetupError:
        return False


def missing(*names, root=False):
    absent = [name for name in names if not (can_sandbox() if name == "bwrap" else program(name))]
    return [*absent, "root"] if root and os.geteuid() != 0 else absent
