"""A made-up host on which a pipeline's steps run in this process, on real git and bubblewrap."""

import secrets
from datetime import UTC, datetime

from onceproof import Assignment, Todo
from onceproof.config.pipeline_file import CommandPipeline
from onceproof.config.settings import Settings
from onceproof.jobs.pipelines.checkouts.worktree import Worktree
from onceproof.jobs.pipelines.commands.launcher import Launcher
from onceproof.jobs.pipelines.commands.repository import mirror_for
from onceproof.jobs.pipelines.commands.work import Work
from onceproof.jobs.pipelines.judge.proofs import Proof
from onceproof.jobs.pipelines.runner import Order
from onceproof.tasks.pipelines.from_file import workspace_of
from support.programs import can_sandbox
from support.repositories import make_repository

PASSWORD = "made-up-password-4711"
# As bubblewrap answers where the kernel does not let it work.
FORBIDDEN = "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"


def write(file, text, mode=0o644):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)
    return file


class Host:
    """A user's home, the app's folder, and a repository. The tests set HOME and the cwd to them."""

    def __init__(self, folder):
        self.folder, self.home, self.app = folder, folder / "home", folder / "srv" / "app"
        self.repo = folder / "git" / "shop"
        write(self.home / ".ssh" / "id", PASSWORD)
        write(self.app / "settings.py", PASSWORD)
        write(self.app / ".onceproof" / "local" / "env", PASSWORD)
        url = f"postgresql://app:{PASSWORD}@db.test/app"
        settings = Settings(database_url=url, pipeline_file=self.app / "onceproof.toml")
        self.workspace = workspace_of(settings)

    def todo(self, **options):
        if not self.repo.exists():
            make_repository(self.repo)
        return Steps(self, options)


class Steps:
    """One todo."""

    def __init__(self, host, options):
        self._workspace, self._now = host.workspace, datetime.now(UTC)
        usual = {"repo": str(host.repo), "base": "main", "sandbox": can_sandbox()}
        self._options = {**usual, "worker": ["true"], "verifier": ["true"], **options}
        self.id, self.base, self.commit, self._runs = secrets.token_hex(8), None, None, 0
        self.worktree = Worktree(self._workspace, self.id)
        self.base = Work(self.spec(), self._workspace).prepare(self.order()).base_commit

    def spec(self, **options):
        return CommandPipeline(**{**self._options, **options})

    def order(self, **facts):
        times = {"created_at": self._now, "updated_at": self._now}
        todo = Todo(id=self.id, key="k", title="Fix", pipeline="fix", state="running", **times)
        return Order(
            assignment=Assignment(todo=todo, params={}, run_id="run"),
            proof=Proof(),
            base_commit=self.base,
            start_commit=self.commit,
            is_retry=self._runs > 0,
            **facts,
        )

    def work(self, *lines, command=None, **facts):
        """A run's worker. A second call is the next run."""
        spec = self.spec(worker=command or shell(*lines))
        found = Work(spec, self._workspace).work(self.order(**facts))
        self.commit, self._runs = found.commit or self.commit, self._runs + 1
        return found

    def verify(self, *lines, command=None, role="verifier", **files):
        """Sets up a clean checkout of the work, and gives a command's complaint and output."""
        spec, order = self.spec(), self.order()
        mirror = mirror_for(spec, self._workspace, order)
        commit = mirror.pin(self.worktree.branch) if self.commit else self.base
        launcher = Launcher(spec, self._workspace, order)
        with self._workspace.scratch(self.id) as scratch:
            folder = mirror.check_out(scratch / "checkout", commit).folder
            assert launcher.set_up(folder) is None
            ending = launcher.run(role, command or shell(*lines), folder, **files)
        return ending.complaint, launcher.output.ending().strip()


def shell(*lines):
    return ["sh", "-ec", "\n".join((": ;", *lines))]
