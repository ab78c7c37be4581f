"""What a worker leaves in its checkout, and what the runtime's git makes of it."""

import os
import subprocess

import pytest

from onceproof.jobs.pipelines.checkouts import git as runtime_git
from onceproof.jobs.pipelines.checkouts.submodules import addresses_in, resolve
from support.hosts import PASSWORD, write
from support.programs import needs
from support.repositories import FILES, FIX, git, make_repository

COMMIT = "git -c user.name=A -c user.email=a@a.test commit -q"
NEST = f"(git init -q web; cd web; echo page > page.js; git add .; {COMMIT} -m New)"
# Put together here, so that no scanner takes this file for a leak.
TOKEN = "ghp" + "_" + "q7Rk2" * 7 + "Z"
KEY = "\n".join(f"-----{e} PRIVATE KEY-----" for e in ("BEGIN", "END")).replace(
    "\n", f"\n{'Tm90' * 16}\n"
)


def changed(found):
    assert found.problem is None
    return [change.path for change in found.changes]


def branches(host):
    return git(host.repo, "branch", "--format=%(refname:short)").split()


def commit_all(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=More")
    return git(folder, "rev-parse", "HEAD")


def test_a_worker_uses_git_and_its_commits_are_kept_also_when_packed(host):
    todo = host.todo()
    found = todo.work(
        *(FIX, "git diff main | grep -q 'a + b'", "git commit -qam First", "echo x > kept.log"),
        *("git add -f kept.log", "git commit -qm Second", "git gc -q", "echo y > loose.txt"),
    )
    assert changed(found) == ["calc.py", "kept.log", "loose.txt"]
    again = todo.work("git status -s", "git log --format=%s")
    assert again.output.splitlines()[1:] == ["Fix", "Second", "First", "Begin"]


def test_files_folders_and_links_may_take_each_others_places(host):
    found = host.todo().work(
        *("mv ci elsewhere", "ln -s elsewhere ci", "rm calc.py", "mkdir calc.py"),
        *("echo x > calc.py/a", "rm -r tests", "echo x > tests", "chmod +x .gitignore"),
    )
    listed = git(host.repo, "ls-tree", "-r", "--format=%(objectmode) %(path)", found.commit)
    assert listed.splitlines() == [
        *("100755 .gitignore", "100644 calc.py/a", "120000 ci"),
        *("100644 elsewhere/deploy.sh", "100644 tests"),
    ]


def test_no_filter_hook_or_setting_that_a_command_wrote_is_obeyed(host):
    ran, elsewhere = host.folder / "ran", host.folder / "elsewhere"
    git(host.folder, "init", "--quiet", "--bare", elsewhere)
    settings = [
        "echo '* filter=mine -diff' > .gitattributes",
        f"git config filter.mine.clean 'touch {ran}; cat'",
        f"git config filter.mine.smudge 'touch {ran}; cat'",
        f"git config core.fsmonitor 'touch {ran}'",
        f"git config url.{elsewhere}.insteadOf {host.repo}",
    ]
    nested = (NEST, "git -c advice.addEmbeddedRepo=0 add web", "git commit -qm Web", "cd web")
    todo = host.todo()
    found = todo.work(FIX, *nested, *settings, "touch page.js", "cd ..", *settings)
    assert "+    return a + b" in found.diff
    assert git(host.repo, "rev-parse", found.branch) == found.commit
    todo.work()
    assert not ran.exists()


def test_a_forged_object_or_a_replace_ref_does_not_change_what_is_pushed(host):
    found = host.todo().work(
        *(FIX, "git commit -qam Fix", "real=$(git rev-parse HEAD:calc.py)"),
        "fake=$(echo forged | git hash-object -w --stdin)",
        "place() { echo .git/objects/$(echo $1 | sed 's,..,&/,'); }",
        "cp -f $(place $fake) $(place $real)",
        "git replace -f $(git rev-parse main:calc.py) $fake",
    )
    assert "-    return a - b\n+    return a + b" in found.diff
    assert "a + b" in git(host.repo, "show", f"{found.branch}:calc.py")
    git(host.repo, "fsck", "--no-dangling")


def test_alternates_and_links_do_not_bring_in_another_repositorys_commits(host):
    todo = host.todo()
    private = host.folder / "private"
    git(host.folder, "clone", "--quiet", host.repo, private)
    write(private / "plans.txt", "private")
    commit = commit_all(private)
    found = todo.work(
        *(FIX, "rm -r .git/objects", f"ln -s {private}/.git/objects .git/objects"),
        f"echo {commit} > .git/refs/heads/{todo.worktree.branch}",
    )
    assert changed(found) == ["calc.py"]
    assert git(host.repo, "rev-parse", f"{found.commit}^") == todo.base


def test_git_gets_no_password_and_has_a_time_limit(host, monkeypatch):
    monkeypatch.setenv("ONCEPROOF_DATABASE_URL", PASSWORD)
    monkeypatch.setenv("SSH_AUTH_SOCK", "the-agent")
    todo = host.todo()
    write(host.repo / ".git/hooks/pre-receive", f"#!/bin/sh\nenv > {host.folder}/env", 0o755)
    todo.work(FIX)
    assert "the-agent" in (host.folder / "env").read_text()
    assert PASSWORD not in (host.folder / "env").read_text()

    os.mkfifo(todo.worktree.folder / "tests/.gitignore")
    monkeypatch.setattr(runtime_git, "TIME_LIMIT", 0.3)
    with pytest.raises(runtime_git.GitError, match=r"timed out after 0\.3 s"):
        todo.worktree.git.answer("ls-files", "--others", "--exclude-standard")


LEAKS = {
    "the value of KEY in key.txt": ['echo "$KEY" > key.txt'],
    "the value of KEY in gone.txt": [
        *('printf "\\0$KEY" > gone.txt', "git add .", "git commit -qm Oops", "rm gone.txt")
    ],
    "the value of KEY in a commit's message": ['git commit -qam "Use $KEY"'],
    "the value of KEY in a file's name": ['touch "$KEY"'],
    "the value of KEY in big": ['(head -c 262140 /dev/zero; echo "$KEY") > big'],
    "the value of KEY in coded": ['echo "$KEY" | base64 > coded'],
    "one of Onceproof's passwords in url": [f"echo {PASSWORD} > url"],
    "an access token in a.py": [f"echo 'T = \"{TOKEN}\"' > a.py"],
    "a private key in id": [f"echo '{KEY}' > id"],
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_secret_fails_the_run_before_any_push_and_is_not_in_the_next_run(host, monkeypatch, leak):
    monkeypatch.setenv("KEY", "correct horse battery")
    todo = host.todo(env={"worker": ["KEY"]})
    found = todo.work(FIX, *LEAKS[leak])
    assert f"left a secret in its work: {leak}. Nothing was pushed" in found.problem
    assert (branches(host), todo.worktree.is_worth_keeping()) == (["main"], True)

    found = todo.work(FIX)
    assert changed(found) == ["calc.py"]
    assert git(host.repo, "rev-list", f"main..{found.branch}") == found.commit


def test_fixtures_of_the_base_made_up_tokens_and_settings_are_no_secrets(host, monkeypatch):
    passed = {"MODE": "staging", "CACHE": str(host.folder), "BUCKET": "shop-pictures-eu"}
    passed |= {"GIT_AUTHOR_NAME": "The shop's agent", "API": "https://api.shop.test/v1"}
    for name, value in passed.items():
        monkeypatch.setenv(name, value)
    make_repository(host.repo, {**FILES, "fixture.txt": f"{TOKEN}\n{KEY}\nshop-pictures-eu\n"})
    found = host.todo(env={"worker": list(passed)}).work(
        "git commit -q --allow-empty -m Mine",
        "cp fixture.txt copy.txt",
        "echo $MODE $CACHE $BUCKET $API password=hunter22 postgres://app:app@db >> fixture.txt",
        f"echo AKIAIOSFODNN7EXAMPLE ghp_{'x' * 36} sk-fading-circle-container-wide >> copy.txt",
    )
    assert changed(found) == ["copy.txt", "fixture.txt"]


@pytest.mark.parametrize(
    "lines",
    [
        [NEST],
        [NEST, "git add . 2>/dev/null", "git commit -qm Web"],
        ["git init -q web", "echo page > web/page.js"],
    ],
    ids=["left", "committed", "with no commit"],
)
def test_work_in_a_nested_repository_is_neither_accepted_nor_deleted(host, lines):
    todo = host.todo()
    for run in ([FIX, *lines], ["date > other"]):
        assert "nested git repository, which no commit can hold: web." in todo.work(*run).problem
        assert (todo.worktree.folder / "web/page.js").read_text() == "page\n"
        assert todo.worktree.is_worth_keeping()
    assert changed(todo.work("rm -rf web/.git")) == ["calc.py", "other", "web/page.js"]
    assert not todo.worktree.is_worth_keeping()


def test_a_repository_that_setup_clones_is_no_work_until_the_worker_changes_it(host):
    setup = [["sh", "-ec", NEST]]
    assert changed(host.todo(setup=setup).work(FIX)) == ["calc.py"]
    assert "nested git" in host.todo(setup=setup).work("date >> web/page.js").problem


@pytest.fixture
def library(host):
    """A submodule at its first commit. Returns its second."""
    library = make_repository(host.repo.with_name("library"), {"lib.txt": "one\n"})
    make_repository(host.repo)
    git(
        host.repo,
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "-q",
        "add",
        "../library",
        "vendor/lib",
    )
    commit_all(host.repo)
    write(library / "lib.txt", "two\n")
    return commit_all(library)


def test_a_submodule_is_in_every_checkout_and_may_be_moved_to_a_published_commit(host, library):
    todo = host.todo()
    assert changed(todo.work(FIX, "grep -q one vendor/lib/lib.txt")) == ["calc.py"]
    assert todo.verify("cat vendor/lib/lib.txt", "git status -s") == (None, "one")
    move = (f"git update-index --cacheinfo 160000,{library},vendor/lib", "git commit -qm Move")
    assert changed(todo.work(*move)) == ["calc.py", "vendor/lib"]
    assert todo.verify("cat vendor/lib/lib.txt") == (None, "two")


def test_an_edit_inside_a_submodule_is_neither_accepted_nor_deleted(host, library):
    todo = host.todo()
    for run in ([FIX, "echo mine > vendor/lib/lib.txt"], []):
        assert "no commit can hold: vendor/lib." in todo.work(*run).problem
        assert (todo.worktree.folder / "vendor/lib/lib.txt").read_text() == "mine\n"
    assert changed(todo.work("git -C vendor/lib checkout -q .")) == ["calc.py"]


def test_only_the_base_says_where_a_submodule_comes_from(host, library):
    todo = host.todo()
    todo.work("sed -i s/library/private/ .gitmodules")
    assert todo.verify("cat vendor/lib/lib.txt") == (None, "one")
    write(host.repo / ".gitmodules", '[submodule "a"]\npath = a\nurl = /srv/private')
    repository, commit = runtime_git.Git(host.repo), commit_all(host.repo)
    assert addresses_in(repository, commit, "/srv/shop") == {"a": "/srv/private"}
    assert addresses_in(repository, commit, "https://git.test/shop") == {}


def test_a_submodule_that_cannot_be_fetched_is_left_out_and_said_to_be(host, library):
    host.repo.with_name("library").rename(host.folder / "moved")
    said = []
    assert changed(host.todo().work(FIX, log=said.append)) == ["calc.py"]
    assert "the submodule vendor/lib is left out" in "".join(said)


@pytest.mark.parametrize(
    ("repo", "address"),
    [
        ("https://git.test/a/shop.git/", "https://git.test/a/lib.git"),
        ("git@git.test:a/shop.git", "git@git.test:a/lib.git"),
        ("git@git.test:shop.git", "git@git.test:lib.git"),
    ],
)
def test_a_relative_submodule_stands_beside_its_repository(repo, address):
    assert resolve("../lib.git", repo) == address


@needs("git-lfs")
def test_lfs_files_are_whole_in_every_checkout_and_new_ones_reach_the_repository(host, monkeypatch):
    monkeypatch.setenv("KEY", "correct horse battery")
    subprocess.run(["git", "lfs", "install", "--skip-repo"], check=True, capture_output=True)
    attributes = "*.png filter=lfs diff=lfs merge=lfs -text\n"
    host.repo = host.repo.with_name("my shop")
    make_repository(host.repo, {**FILES, ".gitattributes": attributes, "logo.png": "logo\n"})
    todo = host.todo(env={"worker": ["KEY"]})
    found = todo.work(
        *("grep -qx logo logo.png", 'test -z "$(git status -s)"', "echo draft > new.png"),
        *("git add .", "git commit -qm Draw", "echo final > new.png"),
        f"git config -f .lfsconfig lfs.url file://{host.folder}/nowhere",
    )
    assert changed(found) == [".lfsconfig", "new.png"]
    assert git(host.repo, "show", f"{found.commit}:new.png").startswith("version https://git-lfs")
    stored = {file.read_text() for file in host.repo.glob(".git/lfs/objects/*/*/*")}
    assert stored == {"logo\n", "draft\n", "final\n"}
    assert todo.verify("cat logo.png new.png") == (None, "logo\nfinal")
    assert "the value of KEY in new.png" in todo.work("echo $KEY > new.png").problem


@pytest.mark.parametrize("kind", ["sha256", "shallow", "tagged"])
def test_other_kinds_of_repository_work(host, kind):
    first = host.folder / "first"
    git(
        host.folder,
        "init",
        "-qb",
        "main",
        f"--object-format={'sha256' if kind == 'sha256' else 'sha1'}",
        first,
    )
    git(make_repository(first), "commit", "--quiet", "--allow-empty", "--message=Second")
    git(first, "tag", "--annotate", "--message=One", "v1")
    depth = ["--depth=1"] * (kind == "shallow")
    git(host.folder, "clone", "--quiet", "--bare", *depth, first.as_uri(), host.repo)
    todo = host.todo(base="v1" if kind == "tagged" else "HEAD")
    assert changed(todo.work(FIX, "git commit -qam Mine")) == ["calc.py"]
    lines = ("git fsck --no-dangling 2>&1", "git describe --abbrev=0", "git log -2 --format=%s")
    assert todo.verify(*lines) == (None, "v1\nMine\nSecond")
