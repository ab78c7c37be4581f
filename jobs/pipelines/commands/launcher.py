"""Starts a pipeline's commands for one attempt at a step, and gathers what they print."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ....config.errors import SetupError
from ....config.pipeline_file import CommandPipeline
from ...base.escaping import as_printed
from ...base.redaction import Redactor
from ..checkouts.mirror import history_of
from ..checkouts.workspace import Workspace, beside
from ..evidence import Role
from ..judge.wording import last_lines, last_words
from ..processes.output import Output
from ..processes.process import REAPER, Exit, run_command
from ..runner import CannotStart, Order
from ..sandbox.outlet import collect
from ..sandbox.view import Place, View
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


def view_for(spec: CommandPipeline, workspace: Workspace) -> View | None:
    """The pipeline's sandbox, if it has one. Raises `CannotStart` unless that is safe and works."""
    if not spec.sandbox:
        return None
    try:
        own = workspace.own(spec.repo)
        return View(spec, spec.sandbox, own, _variables(()), workspace.pipelines)
    except SetupError as error:
        raise CannotStart(str(error).removesuffix(".")) from None


def _variables(passed: Sequence[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in passed or _INHERITED.fullmatch(name)
    }


class Launcher:
    def __init__(self, spec: CommandPipeline, workspace: Workspace, order: Order) -> None:
        self._spec, self._workspace, self._order = spec, workspace, order
        self.redactor = redactor_for(spec)
        self.output = Output(self.redactor, workspace.output_limit, order.log)

    def set_up(self, folder: Path, holding: Sequence[int] = ()) -> str | None:
        """Runs the `setup` commands in a checkout, and says what went wrong."""
        for command in self._spec.setup:
            env = self._environment(self._spec.env.setup)
            ending = self._run("setup", command, self._place(folder), env, holding)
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
        more: Mapping[str, str] = {},
        given: Sequence[Path] = (),
    ) -> Exit:
        """`role` is a step's, or the name of a gate. `more` variables may name `given` files."""
        env = {**more, **self._environment(self._spec.env.of(role))}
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
            named = (values[name] for name in ("{task_file}", "{diff_file}") if name in values)
            given = [*given, *map(Path, named)]
            # Whatever else the report's folder holds is not the command's to see.
            outlets = [(report.parent, scratch / "outlet")] if report and self._view else []
            place = self._place(folder, given, outlets)
            ending = self._run(role, words, place, env, holding, stdout)
            if report and outlets:
                collect(scratch / "outlet" / report.name, report, folder)
            return ending

    def with_last_words(self, complaint: str) -> str:
        words = last_lines(self.redactor(as_printed(self.output.ending())))
        return f"{complaint}. Its output ends: {words}" if words else complaint

    @cached_property
    def _view(self) -> View | None:
        return view_for(self._spec, self._workspace)

    def _place(
        self, folder: Path, given: Sequence[Path] = (), outlets: Sequence[tuple[Path, Path]] = ()
    ) -> Place:
        history = history_of(self._workspace.mirror(self._spec.repo)) / "objects"
        return Place(
            checkout=folder,
            fresh=beside(folder, "fresh"),
            is_for_work=folder == self._workspace.worktree(self._order.assignment.todo.id),
            given=[REAPER, history, *given],
            outlets=outlets,
        )

    def _run(
        self,
        name: str,
        command: Sequence[str],
        place: Place,
        env: dict[str, str],
        holding: Sequence[int],
        stdout: Output | None = None,
    ) -> Exit:
        self.output.note(f"$ {last_words(self.redactor(shlex.join(command)))}")
        sandbox: list[str] = []
        if self._view:
            try:
                sandbox, env = self._view.enclose(name, command, env, place)
            except OSError as error:
                return Exit(None, f"could not start in its sandbox ({error})")
        return run_command(
            command,
            cwd=place.checkout,
            env={**env, "PWD": str(place.checkout)},
            timeout=self._spec.timeout,
            output=stdout or self.output,
            errors=self.output if stdout else None,
            should_stop=self._order.should_stop,
            holding=holding,
            idle_timeout=self._spec.idle_timeout,
            sandbox=sandbox,
        )

    def _environment(self, passed: Sequence[str]) -> dict[str, str]:
        if unset := [name for name in passed if name not in os.environ]:
            self.output.note(f"not set on this worker, so not passed: {', '.join(unset)}")
        return _variables(passed)
