"""What is installed is all of the source, and nothing else."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = PROJECT["tool"]["setuptools"]


def source_files():
    return [
        path
        for layer in ("tasks", "jobs", "models", "config")
        for path in (ROOT / layer).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    ]


def test_package_list_names_every_folder_of_source():
    folders = {path.parent.relative_to(ROOT) for path in source_files() if path.suffix == ".py"}
    found = {"onceproof", *(".".join(["onceproof", *folder.parts]) for folder in folders)}
    assert set(SETUPTOOLS["packages"]) == found


def test_package_data_covers_every_other_file():
    shipped = {
        path
        for package, patterns in SETUPTOOLS["package-data"].items()
        for pattern in patterns
        for path in ROOT.joinpath(*package.split(".")[1:]).glob(pattern)
    }
    assert shipped == {ROOT / "py.typed", *(p for p in source_files() if p.suffix != ".py")}


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    pins = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines()]
    versions = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}
    lists = [
        PROJECT["project"]["dependencies"],
        *PROJECT["project"]["optional-dependencies"].values(),
        *PROJECT["dependency-groups"].values(),
    ]
    for wanted in (Requirement(line) for lines in lists for line in lines):
        version = versions.get(canonicalize_name(wanted.name))
        assert version, f"{wanted.name} has no pin: run ./dev pin"
        assert version in wanted.specifier, f"{wanted} is pinned to {version}: run ./dev pin"


def test_no_pattern_repeats_a_group_possessively():
    """Python 3.11.2, which Debian 12 has, matches those wrongly. An atomic group works."""
    possessive = re.compile(r"\)(?:[*+?]|\{+[\w,{}]*\})\+")
    sources = [path for path in source_files() if path.suffix == ".py"]
    assert [path for path in sources if possessive.search(path.read_text())] == []
