"""Has a commit verified and judged in this process: real git, sandbox and runner, and no Celery."""

import secrets
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from onceproof.config.pipeline_file import CommandPipeline
from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.checkouts.git import Git
from onceproof.jobs.pipelines.checkouts.workspace import Workspace
from onceproof.jobs.pipelines.commands.changes import describe
from onceproof.jobs.pipelines.commands.file_roles import Layout
from onceproof.jobs.pipelines.commands.verification import Verification
from onceproof.jobs.pipelines.evidence import Findings, Recorded, Tree
from onceproof.jobs.pipelines.judge.judge import RunFacts, StepRecord, judge
from onceproof.jobs.pipelines.judge.proofs import Proof
from onceproof.jobs.pipelines.processes.output import Output
from onceproof.jobs.pipelines.runner import Order
from onceproof.jobs.pipelines.storage import dump_findings
from onceproof.jobs.pipelines.values import Assignment, Todo, TodoState
from onceproof.jobs.pipelines.verdict import Verdict
from support.programs import can_sandbox
from support.repositories import git, make_repository

NOW = datetime(2026, 1, 1, tzinfo=UTC)
TODO = Todo(
    # Its scratch folders are named for it, in a folder that other test processes share.
    id=secrets.token_hex(8),
    key="t",
    title="Do the job",
    pipeline="p",
    state=TodoState.RUNNING,
    created_at=NOW,
    updated_at=NOW,
)


@dataclass
class Judged:
    verdict: Verdict
    found: Findings
    # All that the verifier step stored or logged.
    kept: str

    @property
    def reasons(self):
        return " ".join(self.verdict.reasons)


class Project:
    """A repository and its pipeline. The baseline is run once."""

    def __init__(self, folder, files, verifier, **options):
        self.folder, self.files = folder, files
        self.repository = make_repository(folder / "shop", files)
        self._options = {"worker": ["true"], "verifier": verifier, **options}
        if not can_sandbox():
            self._options["sandbox"] = False
        self._base, self._baseline = git(self.repository, "rev-parse", "main"), None

    def judge(self, changes, *, hidden={}, must_pass=(), may_break=(), **options):  # noqa: B006
        """A change is a file's text, a pair to replace in it, `None` to delete it, or a link."""
        spec = CommandPipeline(repo=str(self.repository), base="main", **self._options | options)
        head, log = self._commit(changes), []
        terms = {"must_pass": must_pass, "may_break": may_break, "hidden_tests": list(hidden)}
        proof = Proof(spec.proof, in_repository=True, gates=list(spec.gates), **terms)
        assignment = Assignment(todo=TODO, params={}, run_id="r")
        order = Order(assignment=assignment, proof=proof, base_commit=self._base)
        workspace = Workspace(self.folder / "workspace", report_limit=10**7, output_limit=10**6)
        verification = Verification(spec, workspace)

        repository = Git(self.repository)
        layout, diff = Layout(repository, spec), Output(Redactor(), 10**6)
        work = replace(describe(repository, self._base, head, layout, diff), exit_status=0)
        steps = [_step(1, "worker", replace(work, branch="work"))]
        self._baseline = self._baseline or verification.baseline(order)
        if Tree.BASELINE in proof.trees:
            steps.append(_step(2, "baseline", self._baseline))
            order = replace(order, baseline=self._baseline.trials)
        order = replace(order, hidden_tests=hidden, log=log.append)
        found = verification.verify(order, [steps[0].evidence])
        verdict = judge(RunFacts("t", "p", "r", [*steps, _step(3, "verifier", found)]), proof)
        print(verdict, found.output, sep="\n\n")
        return Judged(verdict, found, dump_findings(found, Redactor()) + "".join(log))

    def _commit(self, changes):
        git(self.repository, "checkout", "--quiet", "-B", "work", "main")
        for name, change in changes.items():
            path = self.repository / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if change is None:
                path.unlink()
            elif isinstance(change, tuple):
                assert change[0] in path.read_text()
                path.write_text(path.read_text().replace(*change))
            elif isinstance(change, str):
                path.write_text(change)
            else:
                path.symlink_to(change)
        git(self.repository, "add", "--all")
        git(self.repository, "commit", "--quiet", "--message=Work")
        return git(self.repository, "rev-parse", "work")


def _step(number, name, findings):
    owner = {"todo": "t", "pipeline": "p", "run": "r", "step": name, "attempt": 1}
    evidence = Recorded(**vars(findings), id=number, started_at=NOW, ended_at=NOW, **owner)
    return StepRecord(name, 1, evidence)
