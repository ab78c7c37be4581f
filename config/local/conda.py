"""Installs a server from conda-forge into a cache, for a machine that has none."""

import asyncio
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import SetupError
from .account import Account


def programs(package: str, versions: str) -> Path:
    """The folder of the package's programs, installed now unless it is cached."""
    prefix = _cache() / package
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    if importlib.util.find_spec("rattler") is None:
        raise SetupError(
            f"This machine has no usable {package}. Install it with the system's package manager, "
            "or run `pip install py-rattler` (Onceproof's extra `local`) and it will be fetched."
        )
    try:
        _make_public_folder(prefix.parent)
        with prefix.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                _install_apart(f"{package} {versions}", prefix)
                complete.touch()
    except OSError as error:
        raise SetupError(
            f"Cannot install {package} in {prefix}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from error
    return prefix / "bin"


def _cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    account = Account.unprivileged()
    if account.is_borrowed and not account.can_enter(home):
        return Path("/var/cache/onceproof")
    return home / "onceproof"


def _make_public_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)


def _install_apart(spec: str, prefix: Path) -> None:
    # In a process of its own: the installer's native threads ignore Ctrl-C and outlive the call.
    sys.stderr.write(f"Installing {prefix.name} from conda-forge into {prefix} (only this once)\n")
    shutil.rmtree(prefix, ignore_errors=True)
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, spec, prefix],
        capture_output=True,
        text=True,
        errors="replace",
        umask=0o022,
        check=False,
    )
    if done.returncode != 0:
        raise SetupError(
            f"conda-forge's {prefix.name} could not be installed: {done.stderr.strip()}\n"
            "Check the network and try again, or install it with the system's package manager."
        )


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    downloads = prefix.parent / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    except Exception as failure:
        sys.stderr.write(f"{failure}\n")
        os._exit(1)
    os._exit(0)  # The same threads can crash an interpreter that is shutting down.
