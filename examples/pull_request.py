"""Opens one pull request for each todo that is proven done.

    export GITHUB_API_URL=https://api.github.com GITHUB_REPOSITORY=owner/name GITHUB_TOKEN=...
    celery -A pull_request worker

The pipelines are in onceproof.toml, with that repository as `repo` and a branch as `base`.
"""

import os

import httpx
from celery import Celery

from onceproof import Applied, NotApplied, Onceproof, Throttled

REPOSITORY = os.environ["GITHUB_REPOSITORY"]

app = Celery("pull_request")
once = Onceproof(app)
github = httpx.Client(
    base_url=f"{os.environ['GITHUB_API_URL']}/repos/{REPOSITORY}",
    headers={"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"},
    timeout=20,
)


def find_pull_request(event):
    """Asked after a crash or a lost reply. An error here means "cannot tell yet"."""
    head = f"{REPOSITORY.partition('/')[0]}:{event['data']['branch']}"
    # Closed ones count: a person may have turned it down already.
    found = github.get("pulls", params={"head": head, "state": "all"}).raise_for_status().json()
    if found:
        return Applied(found[0]["html_url"])
    raise NotApplied(f"there is no pull request from {head}")


# GitHub takes no idempotency key, so the effect is at most once, and `reconcile` ends the doubt.
@once.task(
    key=lambda event: f"pull-request:{event['data']['run']}",
    reconcile=find_pull_request,
    not_applied_on=(httpx.ConnectError, httpx.ConnectTimeout),
    retry_backoff=10,
    max_retries=8,
)
def open_pull_request(event):
    branch, base = event["data"].get("branch"), event["data"].get("base")
    if branch is None:  # a Python pipeline has none
        return None
    todo = once.todos.get(event["key"])
    proof = str(todo.runs[-1].verdict)
    reply = github.post(
        "pulls", json={"title": todo.title, "head": branch, "base": base, "body": proof}
    )
    if reply.status_code == 429 or (reply.status_code == 403 and "Retry-After" in reply.headers):
        raise Throttled(reply.headers.get("Retry-After", 60))
    if reply.is_client_error:
        may_pass = reply.status_code == 403  # also how it says that the hour's quota is used up
        raise NotApplied(f"GitHub answered {reply.status_code}: {reply.text}", retry=may_pass)
    return reply.raise_for_status().json()["html_url"]


once.events.subscribe("todo.done", open_pull_request)
