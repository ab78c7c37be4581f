"""Finds bubblewrap, and learns whether this machine lets it make a sandbox."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import SetupError
from . import conda

# Root keeps its capabilities in a sandbox unless they are dropped, and could undo any mount.
ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1")
_OR_WITHOUT = "To run commands with all of this user's access, set `sandbox = false`."
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def program() -> Path:
    """A bubblewrap that works here. Raises `SetupError` with the cause and the fix."""
    if sys.platform != "linux":
        raise SetupError(f"The sandbox needs Linux. {_OR_WITHOUT}")
    try:
        found = Path(shutil.which("bwrap") or conda.programs("bubblewrap", "*") / "bwrap")
    except SetupError as error:
        raise SetupError(f"The sandbox needs bubblewrap. {error} {_OR_WITHOUT}") from None
    return _tried(found.absolute())


# A failure is not remembered, so a machine that is mended needs no restart.
@functools.cache
def _tried(bwrap: Path) -> Path:
    mounts = ("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    try:
        done = subprocess.run(
            [bwrap, *ISOLATION, *mounts, "/bin/sh", "-c", ":"],
            cwd="/",
            env={"PATH": os.defpath},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if done.returncode == 0:
            return bwrap
        cause = " ".join(done.stderr.split()) or f"{bwrap} exited {done.returncode}"
    raise SetupError(f"The sandbox cannot start here ({cause}). {_fix(bwrap)} {_OR_WITHOUT}")


def _fix(bwrap: Path) -> str:
    if Path("/.dockerenv").exists() or Path("/run/.containerenv").exists():
        return (
            "Let the container make user namespaces: start it with --security-opt "
            "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined."
        )
    if _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1":
        return f"Give {bwrap} an AppArmor profile that allows user namespaces (`userns,`)."
    return (
        "Allow user namespaces: set the sysctl user.max_user_namespaces above 0, "
        "and kernel.unprivileged_userns_clone to 1 if there is one."
    )
