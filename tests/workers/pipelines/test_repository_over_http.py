"""A pipeline whose `repo` is on a server that wants a password."""

from support.repositories import ADD_TEST, FIX, git, script, serve
from support.todos import everything_stored, finish, said
from support.web_servers import GitOverHttp, serving

PASSWORD = "f0r-the-pipeline"


def test_work_is_fetched_and_pushed_over_http_and_the_password_is_kept_nowhere(sandbox):
    state = {"root": sandbox.folder, "login": f"ci:{PASSWORD}".encode()}
    with serving(GitOverHttp, state) as host:
        url = f"http://ci:{PASSWORD}@{host}/served.git"
        once = serve(sandbox, fix={"repo": url, "max_runs": 1})
        git(sandbox.folder, "clone", "--quiet", "--bare", "shop", "served.git")
        worker = sandbox.worker("apps.repairs", env={"no_proxy": "127.0.0.1"})
        done = finish(once, "served", "fix", body=script(FIX, ADD_TEST))
        state["login"] = b"ci:another"
        refused = finish(once, "refused", "fix", body=script(FIX, ADD_TEST))

    [run], served = done.runs, sandbox.folder / "served.git"
    assert (done.state, git(served, "rev-parse", run.branch)) == ("done", run.commit)
    assert "a + b" in git(served, "show", f"{run.branch}:calc.py")
    assert git(served, "rev-parse", "main") == run.base_commit
    assert (refused.state, "Authentication failed" in said(refused)) == ("failed", True)
    assert PASSWORD not in everything_stored(sandbox) + worker.output()
