import codecs

import pytest

from onceproof.config.errors import SetupError
from onceproof.config.pipeline_file import load_pipeline_file

GOOD = """\
[pipelines.fix]
repo = "café"
worker = ["agent", "{task_file}", "-c", "print(f'{name} {task}')"]
verifier = ["pytest", "--junitxml={report}"]
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "onceproof.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_pipeline_file(path)

    return load


def test_defaults_are_the_strict_ones_and_a_path_is_relative_to_the_file(load, tmp_path):
    fix = load(GOOD)["fix"]
    assert (fix.proof, fix.repeat, fix.max_runs, fix.timeout) == ("fail-to-pass", 1, 1, 1800)
    assert fix.repo == str(tmp_path.resolve() / "café")


def test_the_sandbox_is_on_unless_it_is_turned_off(load):
    assert load(GOOD)["fix"].sandbox.network == ["setup", "planner", "worker"]
    assert load(GOOD + "sandbox = true") == load(GOOD)
    assert load(GOOD + "sandbox = false")["fix"].sandbox is False


def test_a_sandbox_path_is_relative_to_the_file_or_to_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    sandbox = load(GOOD + 'sandbox = { readable = ["data/"], writable = ["~/.cache"] }')[
        "fix"
    ].sandbox
    assert sandbox.readable == [str(tmp_path.resolve() / "data")]
    assert sandbox.writable == ["/home/ada/.cache"]


def test_a_gate_can_be_given_variables_and_the_network(load):
    gate = 'gates.review = ["agent", "{task_file}", "{diff_file}"]'
    fix = load(f'{GOOD}{gate}\nenv.review = ["KEY"]\nsandbox.network = ["review"]')["fix"]
    assert (fix.env.of("review"), fix.env.of("worker"), fix.env.of_all()) == (["KEY"], [], {"KEY"})
    assert fix.sandbox.network == ["review"]


@pytest.mark.parametrize("url", ["https://git.test/shop.git", "git@git.test:shop.git"])
def test_a_url_is_kept_as_it_is(load, url):
    assert load(GOOD.replace("café", url))["fix"].repo == url


@pytest.mark.parametrize(
    "content",
    [
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + GOOD.encode(),
        f"# Agentic coding: the fix\n{GOOD}".encode(),
        f"# -*- coding: cp1252 -*-\n{GOOD}".encode(),
    ],
    ids=["crlf", "cr", "bom", "a comment about coding", "a comment that names an encoding"],
)
def test_a_file_saved_another_way_reads_like_a_clean_one(load, content):
    assert load(content) == load(GOOD)


WRONG = {
    "pipelines.fix.timout is not a known key (did you mean 'timeout'?)": GOOD + "timout = 5",
    "pipelines.fix.env.workr is not a known key (did you mean 'worker'?)": GOOD + "env.workr = []",
    "pipeline is not a known key (did you mean 'pipelines'?)": GOOD.replace("lines", "line"),
    "did you mean 'fail-to-pass'?": GOOD + 'proof = "fail_to_pass"',
    "pipelines.fix.verifier is missing": GOOD.rpartition("verifier")[0],
    "pipelines.fix.planner must be a list of words": GOOD + 'planner = "agent --plan"',
    "pipelines.fix.planner must begin with a program": GOOD + 'planner = [""]',
    "pipelines.fix.setup must be a list of commands": GOOD + 'setup = ["npm", "ci"]',
    "pipelines.fix.env must list names": GOOD + 'env = ["KEY"]',
    "pipelines.fix.protect must be a list": GOOD + 'protect = ".github"',
    "which can match nothing": GOOD + 'protect = [""]',
    "pipelines.fix.repeat should be greater than or equal to 1": GOOD + "repeat = 0",
    "pipelines.fix.max_runs should be a valid integer": GOOD + "max_runs = true",
    "pipelines.fix.timeout should be": GOOD + "timeout = nan",
    "pipelines.fix.base must be a branch": GOOD + 'base = "--upload-pack=x"',
    "has {reprot}; did you mean {report}?": GOOD.replace("{report}", "{reprot}"),
    "pipelines.fix.planner cannot use {report}": GOOD + 'planner = ["a", "{report}"]',
    "pipelines.fix.gates must give each name a list": GOOD + 'gates = ["ruff"]',
    "pipelines.fix.gates.lint must be a list of words": GOOD + 'gates.lint = "ruff check"',
    "gates has 'worker', which is the name of a step": GOOD + 'gates.worker = ["a"]',
    "gates has 'a b'; a name may hold only": GOOD + 'gates."a b" = ["a"]',
    "gates has 'lint', which cannot use {report}": GOOD + 'gates.lint = ["a", "{report}"]',
    "has {diff_fiel}; did you mean {diff_file}?": GOOD + 'gates.lint = ["a", "{diff_fiel}"]',
    "pipelines.fix.planner cannot use {diff_file}": GOOD + 'planner = ["a", "{diff_file}"]',
    "env.lnt is not a known key (did you mean 'lint'?)": GOOD + 'gates.lint = ["a"]\nenv.lnt = []',
    "pipelines.fix.env.lint must list names": GOOD + 'gates.lint = ["a"]\nenv.lint = "KEY"',
    "pipelines.fix.sandbox must be true, false or a table": GOOD + 'sandbox = "off"',
    "sandbox must be true, false or": GOOD + "sandbox = 0",
    "sandbox.readble is not a known key (did you mean 'readable'?)": GOOD + "sandbox.readble = []",
    "sandbox.writable must be a list of paths": GOOD + 'sandbox.writable = "~/.cache"',
    "sandbox.readable must be a list of paths": GOOD + 'sandbox.readable = [""]',
    "has '$HOME/a', but no shell expands it": GOOD + 'sandbox.readable = ["$HOME/a"]',
    "readable has '..', which would expose Onceproof's": GOOD + 'sandbox.readable = [".."]',
    "has '.onceproof/local', which would expose": GOOD + 'sandbox.writable = [".onceproof/local"]',
    "whose home folder is not known": GOOD + 'sandbox.readable = ["~nobody-here/a"]',
    "sandbox.network must be a list of steps": GOOD + "sandbox.network = true",
    "no step or gate (did you mean 'verifier'?)": GOOD + 'sandbox.network = ["verifer"]',
    "readable has /a/b, but workers may write /a": (
        GOOD + 'sandbox = { readable = ["/a/b"], writable = ["/a"] }'
    ),
    "pipelines.fix.idle_timeout should be greater than 0": GOOD + "idle_timeout = 0",
    "pipelines.fix.max_active should be greater than or equal to 1": GOOD + "max_active = 0",
    "pipelines.fix.land should be a valid boolean": GOOD + 'land = "yes"',
    "the name 'a/b'": GOOD.replace("fix", '"a/b"'),
    "must stand under a line": GOOD.replace(".fix", ""),
    "has no pipeline": "",
    "line 5": GOOD + "base = main",
}


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_file_is_refused_with_the_key_and_the_fix(load, complaint):
    with pytest.raises(SetupError) as refusal:
        load(WRONG[complaint])
    assert complaint in str(refusal.value)
    assert "onceproof.toml" in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD.encode("utf-16"), "UTF-16"),
        (GOOD.replace("é", "e").encode("utf-16-le"), "UTF-16"),
        (GOOD.encode("utf-16-be"), "UTF-16"),
        (GOOD.encode("cp1252"), "line 2 is not UTF-8"),
        (f"# coding: cp1252\r\n{GOOD}".encode("cp1252"), "line 3 is not UTF-8"),
    ],
    ids=["utf-16", "utf-16-le without a mark", "utf-16-be without a mark", "cp1252", "declared"],
)
def test_a_file_in_another_encoding_is_refused_with_the_cause_and_the_fix(load, content, cause):
    with pytest.raises(SetupError, match=rf"onceproof\.toml: .*{cause}.* Save the file as UTF-8"):
        load(content)


def test_a_refusal_repeats_no_secret(load):
    with pytest.raises(SetupError, match="takes only names") as refusal:
        load(GOOD + 'env.worker = ["KEY=hunter22"]')
    assert "hunter22" not in str(refusal.value)
