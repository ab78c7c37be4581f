"""Loads `onceproof.toml`, and refuses a wrong one with the key and the fix."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pathspec import GitIgnoreSpec
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from .errors import SetupError
from .text_files import NotText, text_of

# Beside the pipeline file: the workspace, and the servers of `onceproof up`.
OWN_FOLDER = ".onceproof"
PIPELINE_NAME = re.compile(r"\w[\w.-]{0,99}")
_PLACEHOLDERS = {
    "setup": (),
    "planner": ("task_file",),
    "worker": ("task_file",),
    "verifier": ("report", "task_file"),
}
_GATE_PLACEHOLDERS = ("task_file", "diff_file")
_STEPS = (*_PLACEHOLDERS, "prepare", "baseline", "validator", "land")
_COMMAND = 'must be a list of words, such as ["pytest", "-q"], since no shell splits it'
_EXPECTED = {
    **dict.fromkeys(("planner", "worker", "verifier"), _COMMAND),
    "setup": 'must be a list of commands, each a list of words, such as [["npm", "ci"]]',
    "env": 'must list names of variables by step, such as { worker = ["AGENT_API_KEY"] }',
    **dict.fromkeys(("tests", "protect"), 'must be a list of patterns, such as ["tests/**"]'),
    "gates": 'must give each name a list of words, such as { lint = ["ruff", "check"] }',
    "sandbox": 'must be true, false or a table, such as { readable = ["~/.config/my-agent"] }',
    **dict.fromkeys(
        ("sandbox.readable", "sandbox.writable"), 'must be a list of paths, such as ["~/.cache/uv"]'
    ),
    "sandbox.network": 'must be a list of steps and gates, such as ["setup", "worker"]',
}


class ProofKind(StrEnum):
    CHECKS = "checks"
    NO_REGRESSION = "no-regression"
    FAIL_TO_PASS = "fail-to-pass"


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        # The text is not repeated: it may be NAME=secret.
        raise ValueError("takes only names; set the values in the worker's environment")
    return name


def _pattern(pattern: str) -> str:
    pattern = pattern.replace("\\", "/").removeprefix("./")
    if not any(each.include is not None for each in GitIgnoreSpec.from_lines([pattern]).patterns):
        raise ValueError(f"has {pattern!r}, which can match nothing")
    return pattern


def _path(path: str, info: ValidationInfo) -> str:
    expanded = os.path.expanduser(path)  # noqa: PTH111
    if expanded.startswith("~"):
        raise ValueError(f"has {path!r}, whose home folder is not known")
    if re.search(r"\$[{A-Za-z_]|\*", path):
        raise ValueError(f"has {path!r}, but no shell expands it; write the path out, or use ~")
    whole, folder = Path(os.path.normpath(_folder(info) / expanded)), _folder(info)
    # Each host checks again, for its own workspace, home and links.
    if folder.is_relative_to(whole) or whole.is_relative_to(folder / OWN_FOLDER):
        raise ValueError(
            f"has {path!r}, which would expose Onceproof's files in {folder}; "
            "list only the files or folders that the commands need"
        )
    return str(whole)


def _folder(info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder


_Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Name = Annotated[_Word, Field(min_length=1)]
_Command = Annotated[list[_Word], Field(min_length=1)]
_Variables = list[Annotated[str, AfterValidator(_variable)]]
_Patterns = list[Annotated[str, AfterValidator(_pattern)]]
_Paths = list[Annotated[_Name, AfterValidator(_path)]]
_Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86400)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class PassedVariables(_Table):
    """Its other keys are the names of gates."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Variables] = Field(init=False)

    setup: _Variables = []
    planner: _Variables = []
    worker: _Variables = []
    verifier: _Variables = []

    def of(self, step_or_gate: str) -> list[str]:
        return list(dict(self).get(step_or_gate, []))

    def of_all(self) -> set[str]:
        return {name for _, names in self for name in names}


class Sandbox(_Table):
    readable: _Paths = []
    writable: _Paths = []
    network: list[_Name] = ["setup", "planner", "worker"]


class CommandPipeline(_Table):
    """One `[pipelines.<name>]` table."""

    repo: _Name = Field(repr=False)
    base: _Name = "HEAD"
    setup: list[_Command] = []
    planner: _Command | None = None
    worker: _Command
    verifier: _Command
    gates: dict[str, _Command] = {}
    sandbox: Sandbox | Literal[False] = Field(default_factory=Sandbox)
    env: PassedVariables = Field(default_factory=PassedVariables)
    proof: ProofKind = Field(default=ProofKind.FAIL_TO_PASS, strict=False)
    tests: _Patterns | None = None
    protect: _Patterns = []
    repeat: int = Field(default=1, ge=1, le=100)
    timeout: _Seconds = 1800
    idle_timeout: _Seconds | None = None
    max_active: int | None = Field(default=None, ge=1)
    land: bool = False
    max_runs: int = Field(default=1, ge=1, le=100)
    queue: _Name | None = None
    review_timeout: _Seconds | None = None

    @field_validator("repo")
    @classmethod
    def _locate(cls, repo: str, info: ValidationInfo) -> str:
        if repo.startswith("-"):
            raise ValueError("must be a path or a URL")
        # As git reads it: a colon before any slash makes it remote.
        if re.match(r"[^/]+:", repo):
            return repo
        return str((_folder(info) / Path(repo).expanduser()).resolve())

    @field_validator("base")
    @classmethod
    def _is_a_ref(cls, base: str) -> str:
        if re.search(r"^[-+]|[\s:^~?*\[\\]|\.\.", base):
            raise ValueError("must be a branch, a tag or a whole commit id")
        return base

    @field_validator("setup", "planner", "worker", "verifier")
    @classmethod
    def _placeholders_are_known(cls, value: list[Any], info: ValidationInfo) -> list[Any]:
        role = str(info.field_name)
        for command in value if role == "setup" else [value]:
            _check_command(command, _PLACEHOLDERS[role])
        return value

    @field_validator("gates")
    @classmethod
    def _gates_are_commands(cls, gates: dict[str, list[str]]) -> dict[str, list[str]]:
        for name, command in gates.items():
            if not re.fullmatch(r"\w[\w-]{0,99}", name):
                raise ValueError(f"has {name!r}; a name may hold only letters, digits, '_' and '-'")
            if name.lower() in _STEPS:
                raise ValueError(f"has {name!r}, which is the name of a step; choose another")
            try:
                _check_command(command, _GATE_PLACEHOLDERS)
            except ValueError as error:
                raise ValueError(f"has {name!r}, which {error}") from None
        return gates

    @field_validator("sandbox", mode="wrap")
    @classmethod
    def _on_or_off(
        cls, value: object, _: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Sandbox | Literal[False]:
        # Left to pydantic, one mistake would be reported once for each side of the union.
        if value is False:
            return False
        return Sandbox.model_validate({} if value is True else value, context=info.context)


def load_pipeline_file(path: Path) -> dict[str, CommandPipeline]:
    """The file's pipelines by name. Raises `SetupError` with all that is wrong in it."""
    document = _parse(path)
    faults = [_unknown(key, key, ["pipelines"]) for key in document if key != "pipelines"]
    tables = document.get("pipelines")
    if not isinstance(tables, dict) or not tables:
        tables = {}
        faults = faults or ["it has no pipeline; begin one with a line such as [pipelines.fix]"]
    pipelines = {}
    for name, table in tables.items():
        if not PIPELINE_NAME.fullmatch(name):
            faults.append(f"the name {name!r} may hold only letters, digits, '_', '-' and '.'")
        elif not isinstance(table, dict):
            faults.append(f"pipelines.{name} must stand under a line such as [pipelines.fix]")
        else:
            try:
                context = {"folder": path.resolve().parent}
                pipelines[name] = CommandPipeline.model_validate(table, context=context)
            except ValidationError as error:
                faults += (_explain(name, fault) for fault in error.errors())
    faults += _disagreements(pipelines)
    if faults:
        raise SetupError(f"{path}: {'; '.join(dict.fromkeys(faults))}.")
    return pipelines


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a complaint about `word`: what was probably meant, or else all the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def _disagreements(pipelines: Mapping[str, CommandPipeline]) -> Iterator[str]:
    """What is wrong between keys that are each right."""
    written = [
        path for each in pipelines.values() if each.sandbox for path in each.sandbox.writable
    ]
    for name, spec in pipelines.items():
        known = [*_PLACEHOLDERS, *spec.gates]
        for key in dict(spec.env):
            if key not in known:
                yield _unknown(f"pipelines.{name}.env.{key}", key, known)
        if not spec.sandbox:
            continue
        where = f"pipelines.{name}.sandbox"
        for key in spec.sandbox.network:
            if key not in known:
                hint = nearest(key, known)
                yield f"{where}.network has {key!r}, which is no step or gate ({hint})"
        for path in spec.sandbox.readable:
            if over := next(filter(Path(path).is_relative_to, written), None):
                yield (
                    f"{where}.readable has {path}, but workers may write {over}, and what a worker "
                    "may write is never what a verifier reads; list only one of them"
                )


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text_of(path.read_bytes()))
    except OSError as error:
        raise SetupError(f"The pipeline file {path} cannot be read: {error.strerror}.") from None
    except NotText as error:
        raise SetupError(f"{path}: {error}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from None


def _check_command(command: list[str], allowed: tuple[str, ...]) -> None:
    if not command[0].strip():
        raise ValueError("must begin with a program")
    unused = [name for name in allowed if not any(f"{{{name}}}" in word for word in command)]
    # Words with spaces are inline scripts, whose braces are their own.
    for word in (word for word in command if len(word.split()) == 1):
        for name in re.findall(r"(?<!\$)\{([\w-]+)\}", word):
            if name in allowed:
                continue
            if name in ("report", *_GATE_PLACEHOLDERS):
                raise ValueError(f"cannot use {{{name}}}")
            if close := difflib.get_close_matches(name.lower(), unused, n=1):
                raise ValueError(f"has {{{name}}}; did you mean {{{close[0]}}}?")


def _explain(pipeline: str, fault: Mapping[str, Any]) -> str:
    keys = [part for part in fault["loc"] if isinstance(part, str)]
    where = ".".join(["pipelines", pipeline, *keys])
    match fault["type"]:
        case "extra_forbidden":
            table = Sandbox if len(keys) > 1 else CommandPipeline
            return _unknown(where, keys[-1], table.model_fields)
        case "missing":
            return f"{where} is missing"
        case "value_error":
            return f"{where} {fault['ctx']['error']}"
        case "enum":
            return f"{where} is no proof: {nearest(str(fault['input']), map(str, ProofKind))}"
    if keys[0] == "gates" and len(keys) > 1:
        return f"{where} {_COMMAND}"
    expected = _EXPECTED.get(".".join(keys)) or _EXPECTED.get(keys[0])
    return f"{where} {expected or fault['msg'].removeprefix('Input ')}"


def _unknown(where: str, key: str, known: Iterable[str]) -> str:
    return f"{where} is not a known key ({nearest(key, known)})"
