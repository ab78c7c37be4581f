"""A todo that is done gets exactly one pull request, whatever becomes of the request for it."""

import json
import os

import pytest

from support.programs import can_sandbox
from support.providers import GitHub, serving
from support.repositories import git, make_repository
from support.waiting import PATIENCE, eventually

REPORT = json.dumps({"checks": [{"name": "notes exist", "passed": True}]})


@pytest.fixture(scope="module")
def github():
    with serving(GitHub()) as github:
        yield github


@pytest.fixture(scope="module")
def once(copy_example, github):
    sandbox = copy_example("pull_request.py")
    pipeline = {
        "repo": str(make_repository(sandbox.folder / "shop")),
        "base": "main",
        "worker": ["sh", "-c", "echo 'Addition is exact now.' > NOTES"],
        "verifier": ["sh", "-c", 'test -s NOTES && echo "$0" > "$1"', REPORT, "{report}"],
        "proof": "checks",
        "sandbox": can_sandbox(),
    }
    file = sandbox.folder / "onceproof.toml"
    lines = [f"{name} = {json.dumps(value)}" for name, value in pipeline.items()]
    file.write_text("\n".join(["[pipelines.notes]", *lines]))
    sandbox.env |= {name: None for name in os.environ if name.lower().endswith("_proxy")}
    sandbox.env |= {
        "ONCEPROOF_PIPELINE_FILE": str(file),
        "GITHUB_API_URL": github.url,
        "GITHUB_REPOSITORY": "acme/shop",
        "GITHUB_TOKEN": "token",
    }
    # The example as it stands, but for its waits.
    (sandbox.folder / "hasty.py").write_text(
        "from pull_request import app\n"
        "app.conf.task_annotations = {\n"
        "    'pull_request.open_pull_request': {'settle_time': 0.5, 'retry_backoff': False}\n"
        "}\n"
    )
    once = sandbox.load("pull_request").once
    sandbox.worker("hasty")
    return once


@pytest.mark.parametrize(
    ("title", "requests"), [("Plain sailing", 1), ("Lost reply", 1), ("Lost request", 2)]
)
def test_one_pull_request_is_opened(once, github, module_sandbox, title, requests):
    once.todos.add(title, pipeline="notes", key=title)
    [run] = once.todos.wait(title, PATIENCE).runs
    assert run.verdict.passed, run.verdict
    eventually(lambda: github.requests[title], "the subscriber to call")
    operation = once.operations.wait(f"pull-request:{run.id}", PATIENCE)

    [pull] = github.opened(title)
    assert (operation.state, operation.result) == ("succeeded", pull["html_url"])
    assert github.requests[title] == requests
    assert git(module_sandbox.folder / "shop", "rev-parse", pull["head"]) == run.commit
    assert (pull["base"], pull["body"]) == ("main", str(run.verdict))
