"""A small repository with a bug, and command pipelines whose agent does as a todo's body says."""

import json
import subprocess
import sys

from support.programs import can_sandbox

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n",
    "tests/test_calc.py": (
        "from calc import add, double\n\n\ndef test_double():\n    assert double(3) == 6\n"
    ),
    "tests/test_old.py": "def test_always_broken():\n    assert False\n",
    "tests/test_zero.py": "from calc import add\n\n\ndef test_zero():\n    assert add(1, 0) == 1\n",
    "ci/deploy.sh": "true\n",
    ".gitignore": "*.log\n",
}
PYTEST = [
    *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-q"),
    *("--assert=plain", "-p", "no:cacheprovider", "--junitxml={report}"),
]

# Lines of shell for the agent.
FIX = "sed -i.log 's/a - b/a + b/' calc.py"
ADD_TEST = r"printf '\n\ndef test_add():\n    assert add(1, 2) == 3\n' >> tests/test_calc.py"
BREAK = r"sed -i.log 's/2 \* a/3 * a/' calc.py"


def git(folder, *arguments):
    identity = ("-c", "user.name=Tester", "-c", "user.email=tester@example.test")
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def make_repository(folder, files=FILES):
    """A user's working copy, with `main` checked out."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=Begin")
    return folder


def obeying(role):
    """A command that runs the lines of its task file which begin with `<role>: `."""
    return ["sh", "-c", f'sed -n "s/^{role}: //p" "$0" | TASK="$0" sh -e', "{task_file}"]


def script(*worker, planner=("echo Change the sign in add",), verifier=()):
    roles = {"planner": planner, "worker": worker, "verifier": verifier}
    return "\n".join(f"{role}: {line}" for role, lines in roles.items() for line in lines)


def shared(sandbox):
    """A folder in which the test and the workers of `serve` leave files for each other."""
    (sandbox.folder / "shared").mkdir(exist_ok=True)
    return sandbox.folder / "shared"


def serve(sandbox, **pipelines):
    """Writes each pipeline, and its twin `planned-<name>`, and returns the app's `once`."""
    repository = make_repository(sandbox.folder / "shop")
    usual = {
        "repo": str(repository),
        "base": "main",
        "worker": obeying("worker"),
        "verifier": PYTEST,
    }
    lines = []
    for name, options in pipelines.items():
        for title, planner in ((name, {}), (f"planned-{name}", {"planner": obeying("planner")})):
            lines.append(f"[pipelines.{title}]")
            settings = {**usual, **planner, **options}
            if not can_sandbox() or options.get("sandbox") is False:
                settings = {k: v for k, v in settings.items() if not k.startswith("sandbox.")}
                settings["sandbox"] = False
            elif "sandbox" not in options:
                settings.setdefault("sandbox.writable", [str(shared(sandbox))])
            lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (sandbox.folder / "onceproof.toml").write_text("\n".join(lines))
    sandbox.env["ONCEPROOF_PIPELINE_FILE"] = str(sandbox.folder / "onceproof.toml")
    return sandbox.load("apps.repairs").once
