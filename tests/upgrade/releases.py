"""Earlier releases, taken from this repository's history, and processes that run their code."""

import io
import os
import secrets
import subprocess
import sys
import tarfile
import tomllib
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path

import onceproof
from support.programs import program
from support.sandbox import TESTS
from upgrade.remote import Remote

# Every test of this folder runs for each of these.
RELEASES = {
    "0.1.0": "d6f9c07d1c1ea70db62b147d9298aba4f1a38443",
}

APP = "upgrade.app"
LEASE_TTL = 2


@dataclass(frozen=True)
class Code:
    """One version of Onceproof. The ledger's entries carry its `name`."""

    name: str
    package: Path
    env: dict

    def environment(self, env=None):
        return {"CODE_NAME": self.name, "CODE_FOLDER": self.package, **self.env, **(env or {})}

    def worker(self, sandbox, *queues, concurrency, env=None):
        """Starts a prefork worker. Its `wait_ready` waits for it."""
        return sandbox.worker(
            APP,
            pool="prefork",
            concurrency=concurrency,
            args=[f"--queues={','.join(queues)}"],
            env=self.environment(env),
            wait=False,
        )

    def migrate(self, sandbox):
        ended = sandbox.run("celery", "-A", APP, "onceproof", "migrate", env=self.environment())
        assert ended.returncode == 0, ended.stdout + ended.stderr

    def sender(self, sandbox):
        """The module `upgrade.app`, in a process that has this code."""
        secret, address = secrets.token_hex(), sandbox.folder / f"{secrets.token_hex(4)}.port"
        command = (sys.executable, "-P", "-m", "upgrade.remote", APP, address)
        child = sandbox.spawn(*command, env=self.environment({"REMOTE_SECRET": secret}))
        child.wait_until(address.exists)
        return Remote(Client(("127.0.0.1", int(address.read_text())), authkey=secret.encode()))


CURRENT = Code("current", Path(onceproof.__file__).parent, {})


def lacking(commit):
    """What this machine needs before it can unpack that commit, if anything."""
    if not program("git"):
        return "git"
    if _git("cat-file", "-e", f"{commit}^{{commit}}", check=False).returncode:
        return f"the commit {commit} (git fetch --unshallow)"
    return None


def unpack(commit, folder):
    package = folder / "onceproof"
    with tarfile.open(fileobj=io.BytesIO(_git("archive", commit).stdout)) as archive:
        # Python 3.11.2 has no `filter=`, and later ones warn without a filter.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(package)
    _write_metadata(tomllib.loads((package / "pyproject.toml").read_text())["project"], folder)
    return Code("release", package, {"PYTHONPATH": os.pathsep.join([str(folder), str(TESTS)])})


def _write_metadata(project, folder):
    """Hides the installed entry points, which would make `celery` import the current modules."""
    metadata = folder / f"onceproof-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: onceproof\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def _git(*arguments, check=True):
    return subprocess.run(["git", *arguments], cwd=TESTS.parent, capture_output=True, check=check)
