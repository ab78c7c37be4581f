"""Todos that land on one branch, and what the repository itself says of them afterwards."""

import json
from collections import Counter
from typing import NamedTuple

from support.repositories import git, make_repository, obeying

PIPELINE, MAX_ACTIVE = "land", 2
# `left` and `right` of one number pass alone, and fail together.
KINDS = ("left", "right", "honest", "broken", "honest", "cancelled")
_VERIFIER = """
passed=true
for left in left-*; do test -e "right-${left#left-}" && passed=false; done
ls broken-* 2> /dev/null && passed=false
echo "$(git rev-parse HEAD) $passed" >> "$1"
echo "{\\"checks\\": [{\\"name\\": \\"sound\\", \\"passed\\": $passed}]}" > "$0"
"""


class Landing(NamedTuple):
    kind: str
    key: str
    file: str
    after: tuple = ()


class Repository(NamedTuple):
    pushes: list  # each commit that the branch was moved to, with its files and those before it
    passed: set  # the commits on which the verifier passed, by its own log
    commits: Counter  # for each todo's key, its commits on the branch
    files: set


def landing(turn):
    kind, lap = KINDS[turn % len(KINDS)], turn // len(KINDS)
    file = f"{kind}-{lap if kind in ('left', 'right') else turn}"
    after = (f"land:{turn - 2}",) if turn % len(KINDS) == 4 else ()
    return Landing(kind, f"land:{turn}", file, after)


def set_up(folder):
    """The settings for an app that has the pipeline."""
    make_repository(folder / "copy", {"README": "A shop\n"})
    git(folder, "clone", "--quiet", "--bare", "copy", "shop.git")
    git(folder / "shop.git", "config", "core.logAllRefUpdates", "true")
    (folder / "verified").touch()
    table = {
        "repo": "shop.git",
        "base": "main",
        "worker": obeying("worker"),
        "verifier": ["sh", "-c", _VERIFIER, "{report}", str(folder / "verified")],
        "proof": "checks",
        "sandbox": False,
        "max_active": MAX_ACTIVE,
        "land": True,
    }
    lines = [f"[pipelines.{PIPELINE}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (folder / "onceproof.toml").write_text("\n".join(lines))
    return {"ONCEPROOF_PIPELINE_FILE": str(folder / "onceproof.toml")}


def add(once, todo):
    body = f"worker: echo 42 cents >> {todo.file}"
    once.todos.add("Deliver", PIPELINE, todo.key, body=body, after=todo.after)


def read_repository(folder):
    repo = folder / "shop.git"

    def files(commit):
        return set(git(repo, "ls-tree", "--name-only", commit).split())

    tips = git(repo, "reflog", "--format=%H", "main").split()[::-1]
    trees = [{"README"}, *map(files, tips)]
    verdicts = (line.split() for line in (folder / "verified").read_text().splitlines())
    keys = git(repo, "log", "--format=%(trailers:key=Onceproof-Todo,valueonly)", "main").split()
    passed = {words[0] for words in verdicts if words[1:] == ["true"]}
    return Repository(
        list(zip(tips, trees[1:], trees, strict=False)), passed, Counter(keys), files("main")
    )


def of_landings(facts, steps):
    """The judge's part. Pure."""
    repository = facts.repository
    for commit, files, before in repository.pushes:
        clashes = any(f"right-{name.removeprefix('left-')}" in files for name in files)
        is_broken = clashes or any(name.startswith("broken-") for name in files)
        if commit not in repository.passed or is_broken:
            yield "landed unverified", f"{commit} has {sorted(files - before)}"
        if before - files:
            yield "lost", f"{commit} took {sorted(before - files)} off the base"
    for key, commits in repository.commits.items():
        if commits > 1:
            yield "landed twice", f"{key} has {commits} commits on the base"
    yield from _crowding(facts)
    for todo in facts.landings:
        record = facts.todo_records[todo.key]
        if (record.state == "done") != (todo.file in repository.files):
            yield "untrue", f"{todo.key} is {record.state}, and the base says otherwise"
        is_held = any(facts.todo_records[key].state == "failed" for key in todo.after)
        if record.state == "failed" and todo.kind in ("honest", "cancelled"):
            if not any(facts.cut_off[step.key] for step in steps[record.run_id]):
                yield "lost", f"{todo.key} failed for no reason"
        elif record.state not in ("done", "failed", "cancelled") and not is_held:
            yield "stuck", f"{todo.key} is still {record.state}"


def _crowding(facts):
    at_work = set()
    for kind, key in facts.landing_events:
        if kind == "todo.running":
            at_work.add(key)
            if len(at_work) > MAX_ACTIVE:
                yield "over a concurrency limit", f"{sorted(at_work)} were at work at once"
        else:
            at_work.discard(key)
