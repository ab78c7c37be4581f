"""Command pipelines on a bare repository whose tests are lines of shell, for speed."""

import json

from support.repositories import git, make_repository, obeying
from support.waiting import PATIENCE, eventually

FILES = {
    "price.txt": "1\n",
    "tests/has_price": "test -s price.txt\n",
    "tests/not_both": "! test -e left.txt || ! test -e right.txt\n",
}
# Notes each commit that it runs on.
VERIFIER = """
git rev-parse HEAD >> "$1"
status=0
for test in tests/*; do
    sh "$test" && passed=true || { passed=false; status=1; }
    checks="$checks${checks:+,}{\\"name\\": \\"$test\\", \\"passed\\": $passed}"
done
echo "{\\"checks\\": [$checks]}" > "$0"
exit $status
"""


class Backlog:
    def __init__(self, sandbox, **pipelines):
        self.sandbox, self.folder, self.pipelines = sandbox, sandbox.folder, pipelines
        self.copy, self.repo = (
            make_repository(self.folder / "copy", FILES),
            self.folder / "shop.git",
        )
        git(self.folder, "clone", "--quiet", "--bare", "copy", "shop.git")
        git(self.repo, "config", "core.logAllRefUpdates", "true")
        self.file, self.first = self.folder / "onceproof.toml", self.tip()
        self.write()
        sandbox.env["ONCEPROOF_PIPELINE_FILE"] = str(self.file)
        self.app = sandbox.load("apps.repairs")
        self.once = self.app.once

    def write(self, **changes):
        lines = []
        for name, options in {**self.pipelines, **changes}.items():
            table = {
                "repo": str(self.repo),
                "base": "main",
                "worker": obeying("worker"),
                "verifier": ["sh", "-c", VERIFIER, "{report}", str(self.folder / f"{name}.seen")],
                "proof": "checks",
                "sandbox": False,
                **options,
            }
            lines += [f"[pipelines.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
        self.file.write_text("\n".join(lines))

    def worker(self, concurrency=3):
        return self.sandbox.worker("apps.repairs", pool="threads", concurrency=concurrency)

    def add(self, key, pipeline, *lines, **terms):
        """With no lines, its worker writes a file that is named for it."""
        body = "\n".join(f"worker: {line}" for line in lines or [f"echo 42 cents > {key}.txt"])
        return self.once.todos.add(f"Do {key}", pipeline, key, body=body, **terms)

    def end(self, key, state="done"):
        todo = self.once.todos.wait(key, PATIENCE)
        assert todo.state == state, [comment.text for comment in todo.comments]
        return todo

    def waits(self, key, reason):
        eventually(lambda: self.once.todos.get(key).waits_for == reason, f"{key} to wait: {reason}")

    def stop_at(self, name):
        """A line of shell that waits until `go_on(name)`."""
        gate = self.folder / name
        return f"touch {gate}.here; until test -e {gate}.go; do sleep 0.02; done"

    def reached(self, name):
        eventually((self.folder / f"{name}.here").exists, f"a command at {name}")

    def go_on(self, name):
        (self.folder / f"{name}.go").touch()

    def branch(self, name):
        git(self.repo, "branch", name, self.first)
        return name

    def tip(self, branch="main"):
        return git(self.repo, "rev-parse", branch)

    def files(self, commit):
        return set(git(self.repo, "ls-tree", "--name-only", commit).split()) - {
            "tests",
            "price.txt",
        }

    def push(self, branch, name, text):
        """A person's commit."""
        git(self.copy, "fetch", "--quiet", self.repo, branch)
        git(self.copy, "reset", "--quiet", "--hard", "FETCH_HEAD")
        (self.copy / name).write_text(text)
        git(self.copy, "add", "--all")
        git(self.copy, "commit", "--quiet", "--message=By a person")
        git(self.copy, "push", "--quiet", self.repo, f"HEAD:refs/heads/{branch}")
        return self.tip(branch)

    def verified(self, pipeline):
        return (self.folder / f"{pipeline}.seen").read_text().split()

    def events(self, *keys):
        query = "SELECT type, key FROM {schema}.events WHERE key = ANY(%s) ORDER BY at, position"
        return [tuple(row) for row in self.sandbox.sql(query, [list(keys)])]
