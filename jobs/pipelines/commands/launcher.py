"""Starts a pipeline's commands for one attempt at a step, and gathers what they print."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ....config.pipeline_file import CommandPipeline
from ...base.redaction import Redactor
from ..checkouts.workspace import Workspace
from ..evidence import Role
from ..judge.wording import last_words
from ..processes.output import Output
from ..processes.process import Exit, run_command
from ..runner import Order
from . import task_file

# Where programs and their settings are. Anything else is passed only if `env` names it.
_INHERITED = re.compile(
    "PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_[A-Z]+|XDG_[A-Z]+_HOME"
    "|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
    "|VIRTUAL_ENV|CONDA_PREFIX|PYENV_ROOT|NVM_DIR|JAVA_HOME|GOPATH|GOROOT|CARGO_HOME|RUSTUP_HOME"
)


def redactor_for(spec: CommandPipeline) -> Redactor:
    """One step can leave a secret where another prints it, so each hides those of all."""
    return Redactor(os.environ.get(name, "") for name in spec.env.of_all())


class Launcher:
    def __init__(self, spec: CommandPipeline, workspace: Workspace, order: Order) -> None:
        self._spec, self._workspace, self._order = spec, workspace, order
        self.redactor = redactor_for(spec)
        self.output = Output(self.redactor, workspace.output_limit, order.log)

    def set_up(self, folder: Path, holding: Sequence[int] = ()) -> str | None:
        """Runs the `setup` commands in a checkout, and says what went wrong."""
        for command in self._spec.setup:
            ending = self._run(command, folder, self._environment(self._spec.env.setup), holding)
            if ending.complaint:
                return self.with_last_words(
                    f"could not be set up: `{shlex.join(command)}` {ending.complaint}"
                )
        return None

    def run(
        self,
        role: Role | str,
        command: Sequence[str],
        folder: Path,
        *,
        holding: Sequence[int] = (),
        report: Path | None = None,
        stdout: Output | None = None,
        imports: Path | None = None,
        diff_file: Path | None = None,
    ) -> Exit:
        """`role` is a step's, or the name of a gate."""
        env = self._environment(self._spec.env.of(role))
        if imports:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(imports), env.get("PYTHONPATH")]))
        values = {"{diff_file}": str(diff_file)} if diff_file else {}
        if report:
            values["{report}"] = env["ONCEPROOF_REPORT"] = str(report)
            # Otherwise one file that fails to load hides how every other test stands.
            options = env.get("PYTEST_ADDOPTS", "")
            env["PYTEST_ADDOPTS"] = f"{options} --continue-on-collection-errors".strip()
        with self._workspace.scratch(self._order.assignment.todo.id) as scratch:
            if any("{task_file}" in word for word in command):
                path = scratch / "task.md"
                reader = Role.VERIFIER if role in self._spec.gates else Role(role)
                text = task_file.render(self._order.assignment, self._order.proof, reader)
                path.write_text(text, "utf-8", "replace")
                values["{task_file}"] = str(path)
            words = [
                re.sub(r"\{\w+\}", lambda found: values.get(found[0], found[0]), word)
                for word in command
            ]
            return self._run(words, folder, env, holding, stdout)

    def with_last_words(self, complaint: str) -> str:
        words = last_words(self.output.ending())
        return f"{complaint}. Its output ends: {words}" if words else complaint

    def _run(
        self,
        command: Sequence[str],
        folder: Path,
        env: dict[str, str],
        holding: Sequence[int],
        stdout: Output | None = None,
    ) -> Exit:
        self.output.note(f"$ {last_words(self.redactor(shlex.join(command)))}")
        return run_command(
            command,
            cwd=folder,
            env={**env, "PWD": str(folder)},
            timeout=self._spec.timeout,
            output=stdout or self.output,
            errors=self.output if stdout else None,
            should_stop=self._order.should_stop,
            holding=holding,
        )

    def _environment(self, passed: Sequence[str]) -> dict[str, str]:
        if unset := [name for name in passed if name not in os.environ]:
            self.output.note(f"not set on this worker, so not passed: {', '.join(unset)}")
        return {
            name: value
            for name, value in os.environ.items()
            if name in passed or _INHERITED.fullmatch(name)
        }
