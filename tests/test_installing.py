"""What a newcomer gets from a wheel, and from a git URL."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
SOURCE = ["tasks", "jobs", "models", "config", "pyproject.toml", "py.typed", "LICENSE", "README.md"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The source as it stands, committed or not."""
    copy = tmp_path_factory.mktemp("repository")
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in SOURCE)]:
        if path.is_dir():
            shutil.copytree(path, copy / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.exists():
            shutil.copy(path, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@onceproof.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=source"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-I", "-m", "pip", "wheel", *OFFLINE, f"--wheel-dir={folder}", repository)
    return install(next(folder.glob("*.whl")), folder)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("git"))


def install(source, folder):
    """Into a new virtualenv, which borrows libraries from this one and needs no network."""
    home = folder / "a new venv"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "bin/python", "-I", "-m", "pip"]
    run(*pip, "install", *OFFLINE, "--ignore-installed", source)
    (packages / "libraries.pth").write_text(str(link_declared_libraries(folder / "libraries")))
    return home


def link_declared_libraries(folder):
    """Only what `onceproof[local]` would pull in, so that an undeclared import fails."""
    folder.mkdir()
    for name in {name for name, _ in requirements_of("onceproof", "local", set())}:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
    return folder


def requirements_of(name, extra, found):
    for wanted in map(Requirement, metadata.requires(name) or ()):
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            for each in {(wanted.name, extra) for extra in ("", *wanted.extras)} - found:
                found.add(each)
                requirements_of(*each, found)
    return found


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_files(home):
    [package] = home.glob("lib/python*/site-packages/onceproof")
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in files}


def test_demo_keeps_its_promises_in_an_empty_folder_from_a_git_url(from_git, tmp_path):
    output = run(from_git / "bin/onceproof", "demo", cwd=tmp_path)
    assert re.findall(r"charges for order \d+: (\d+)", output) == ["2", "1", "1", "1"]
    assert re.findall(r"the todo: (\w+)", output) == ["failed", "done", "failed", "done"]
    assert list(tmp_path.iterdir()) == []


def test_wheel_installs_the_same_program_as_the_git_url(from_wheel, from_git, tmp_path):
    assert installed_files(from_wheel) == installed_files(from_git)
    assert "Exits 1" in run(from_wheel / "bin/onceproof", "demo", "--help", cwd=tmp_path)


def test_install_takes_no_name_that_an_app_could_have(from_wheel):
    [packages] = from_wheel.glob("lib/python*/site-packages")
    names = {path.name.partition("-")[0] for path in packages.iterdir()}
    assert names == {"onceproof", "libraries.pth"}
    where = run(from_wheel / "bin/python", "-Ic", "import onceproof; print(onceproof.__file__)")
    assert Path(where.strip()).is_relative_to(packages)
