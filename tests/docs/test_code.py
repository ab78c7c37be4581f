"""Every block of code in the manual works.

A page's Python and SQL run in order in one module, on real servers, after the preludes in
`preludes/`. A block under `<!-- from: PATH -->` is an excerpt of a file that other tests run.
"""

import json
import tomllib
from textwrap import dedent

import pytest

from onceproof.config.pipeline_file import load_pipeline_file
from support.pages import ROOT, Page, all_pages

RUN = {"python", "sql"}
PARSED = {"json", "toml"}
COMMANDS = {"sh", "console"}  # test_commands_and_links.py reads these
NOT_CODE = {"nginx", "text", "mermaid"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.path.relative_to(ROOT)))


def run(page, sandbox):
    sandbox.env["ONCEPROOF_SCHEMA"] = None
    return sandbox.run("python", "-m", "support.page_runner", page.path)


def is_excerpt(code, source):
    wanted, lines = code.strip("\n"), source.splitlines()
    length = len(wanted.splitlines())
    return any(dedent("\n".join(lines[at : at + length])) == wanted for at in range(len(lines)))


@each([page for page in all_pages() if page.program])
def test_the_page_runs(page, sandbox):
    done = run(page, sandbox)
    assert done.returncode == 0, done.stdout + done.stderr


@each([page for page in all_pages() if page.blocks])
def test_every_other_block_is_sound(page, tmp_path):
    assert "```" not in page.prose, "a fence is not closed"
    for block in page.blocks:
        place = f"{page.path.name}:{block.line}"
        if block.source:
            source = (ROOT / block.source).read_text()
            assert is_excerpt(block.code, source), f"{place} is not in {block.source}"
            continue
        known = RUN | PARSED | COMMANDS | NOT_CODE
        assert block.language in known, f"{place} needs one of the languages {sorted(known)}"
        if block.language == "json":
            json.loads(block.code)
        if block.language == "toml" and "pipelines" in tomllib.loads(block.code):
            (tmp_path / "onceproof.toml").write_text(block.code)
            load_pipeline_file(tmp_path / "onceproof.toml")


def test_a_page_fails_on_the_line_that_is_wrong(sandbox):
    (path := sandbox.folder / "wrong.md").write_text(
        dedent("""\
            ```python
            @once.task(key="double:{n}")
            def double(n):
                return n + n
            ```
            1. And then:
               ```python
               assert double.delay(2).get(timeout=60) == 4
               assert double.delay(3).get(timeout=60) == 9
               ```
        """)
    )
    done = run(Page(path), sandbox)
    assert done.returncode == 1
    assert 'wrong.md", line 9' in done.stderr
    assert "AssertionError" in done.stderr
