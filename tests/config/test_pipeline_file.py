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
