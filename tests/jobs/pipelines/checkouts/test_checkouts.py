"""Git's part, on real repositories and without a worker."""

import pytest

from onceproof.config.pipeline_file import CommandPipeline
from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.checkouts.git import Git
from onceproof.jobs.pipelines.checkouts.mirror import Mirror
from onceproof.jobs.pipelines.checkouts.workspace import Workspace, locked
from onceproof.jobs.pipelines.checkouts.worktree import Worktree
from onceproof.jobs.pipelines.commands.changes import describe
from onceproof.jobs.pipelines.commands.edits import find_edits
from onceproof.jobs.pipelines.commands.file_roles import Layout
from onceproof.jobs.pipelines.evidence import Outcome, Result
from onceproof.jobs.pipelines.processes.output import Output
from onceproof.jobs.pipelines.runner import CannotStart
from support.repositories import git, make_repository

TODO_ID = "0123456789abcdef"


def changed(folder, before, after):
    """A repository whose last commit writes `after` over `before`. `None` deletes a file."""
    make_repository(folder, {"README": "A shop\n", **before})
    for name, text in after.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=Change")
    return Git(folder)


def findings(repository, verifier=("pytest",), **options):
    spec = CommandPipeline(repo=".", worker=["agent"], verifier=list(verifier), **options)
    return describe(repository, "HEAD^", "HEAD", Layout(repository, spec), Output(Redactor(), 9999))


@pytest.mark.parametrize(
    ("after", "is_work"),
    [
        ({"pkg/__init__.py": ""}, True),
        ({"a.py": None}, True),
        ({"a.py": "x = 1\n"}, True),
        ({"a.py": "x = 1\ny = 2\n# TODO: z\n", "b.py": "z = 3\n"}, True),
        ({"logo.png": "\0\1"}, True),
        ({"a.py": "status: ok\n"}, True),
        ({"a.py": "x = 1\nNone\n"}, True),
        ({"a.py": "TODO: ok\n"}, False),
        ({"result.txt": "status: ok\n"}, False),
        ({"result.txt": ""}, False),
        ({"result.txt": "done\n"}, False),
        ({"a.py": "x = 1\n\ny = 2\n# TODO: implement\n"}, False),
        ({"a.py": "TODO\n"}, False),
    ],
)
def test_a_change_is_judged_as_a_whole(tmp_path, after, is_work):
    assert findings(changed(tmp_path, {"a.py": "x = 1\ny = 2\n"}, after)).delivered is is_work


def test_the_default_layout_knows_tests_runner_settings_and_the_verifiers_own_scripts(tmp_path):
    tests = {
        **dict.fromkeys(["src/test/java/ATest.java", "a_test.go", "src/a.spec.ts"], "x"),
        **dict.fromkeys(["conftest.py", "pytest.py", "bin/check.py", "Makefile"], "x"),
        "pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-p mine'",
        "package.json": '{"scripts": {"test": "true"}}',
    }
    source = {
        **dict.fromkeys(["calc.py", "src/contest.py", "lib/latest.js"], "x"),
        "lib/pyproject.toml": "[project]\ndependencies = ['redis']",
        "lib/package.json": '{"dependencies": {"left-pad": "1"}}',
    }
    repository = changed(tmp_path, {}, tests | source)
    verifier = ["sh", "-c", "make build && python3 bin/check.py calc.py {report}"]
    assert {each.path for each in findings(repository, verifier).changes if each.is_test} == {
        *tests
    }


def test_a_pipelines_own_tests_leave_what_steers_the_runner_among_the_tests(tmp_path):
    steering = {
        **dict.fromkeys(["conftest.py", "pytest.py", "check.py"], "x"),
        "pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-p mine'",
    }
    others = dict.fromkeys(["qa/a.py", "a_test.go", "tox.ini"], "x")
    repository = changed(tmp_path, {}, steering | others)
    changes = findings(repository, ["python", "check.py"], tests=["qa/**", "!tox.ini"]).changes
    assert {each.path for each in changes if each.is_test} == {*steering, "qa/a.py"}


def test_an_edited_test_is_told_from_its_neighbours_where_reports_name_no_file(tmp_path):
    text = """describe('Cart', () => {
      it('adds', () => {
        one();
      });
      it('is \\'new\\'', ok);
    });"""
    edited = "import { more } from './cart';\n" + text.replace("one()", "one(); more()")
    repository = changed(tmp_path, {"cart.test.js": text}, {"cart.test.js": edited})
    titles = ["Cart adds", "Cart is 'new'", "Till opens"]
    tests = [Result(f"{title}::{title}", Outcome.PASSED, place=title) for title in titles]
    edits = find_edits(repository, repository.differences("HEAD^", "HEAD"), tests)
    assert [edits.get(test.id) for test in tests] == [
        ("cart.test.js", True),
        ("cart.test.js", False),
        None,
    ]


def test_a_file_may_replace_a_folder_in_a_mixed_tree(tmp_path):
    make_repository(tmp_path, {"a/b": "x", "c": "x"})
    git(tmp_path, "mv", "a", "d")
    git(tmp_path, "mv", "c", "a")
    git(tmp_path, "commit", "--quiet", "--message=Swap")
    repository = Git(tmp_path)
    tree = repository.overlay("HEAD^", repository.differences("HEAD^", "HEAD"))
    assert tree == git(tmp_path, "rev-parse", "HEAD^{tree}")


@pytest.mark.parametrize("clone", [["--bare"], ["--depth=1"]], ids=["bare", "shallow"])
def test_work_travels_between_hosts_through_the_repository(tmp_path, clone):
    changed(tmp_path / "first", {}, {"a.py": "x = 1\n"})
    git(tmp_path / "first", "tag", "v1")
    git(tmp_path, "clone", "--quiet", *clone, (tmp_path / "first").as_uri(), "shop é")
    repo = str(tmp_path / "shop é")
    hosts = [Workspace(tmp_path / name, report_limit=1, output_limit=1) for name in ("a b", "c")]
    here, there = (Mirror(host.mirror(repo), repo, 60, lambda: False) for host in hosts)

    base, worktree = here.pin("main"), Worktree(hosts[0], TODO_ID)
    worktree.open(here, base, "main", base)
    before = worktree.snapshot()
    (worktree.folder / '-"odd\n name').write_text("y")
    commit = worktree.commit(base, before, "Work")
    assert git(worktree.folder, "rev-parse", "main", "v1").split() == [base, base]
    here.push(worktree.git, commit, worktree.branch)

    assert there.pin(f"refs/heads/{worktree.branch}") == commit
    assert (there.check_out(tmp_path / "clean", commit).folder / '-"odd\n name').read_text() == "y"


def test_two_attempts_never_share_a_worktree(tmp_path):
    worktree = Worktree(Workspace(tmp_path, report_limit=1, output_limit=1), TODO_ID)
    with locked(worktree.folder, patience=0):
        assert not worktree.discard()
        with pytest.raises(CannotStart, match="still using"), locked(worktree.folder, patience=0):
            pass
    assert worktree.discard()
