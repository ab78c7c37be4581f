"""The commands and flags that the manual names exist, and its links lead somewhere."""

import re
from urllib.parse import unquote, urlsplit

import click
import pytest

from onceproof.tasks.cli.entry import main
from support.pages import ROOT, Page, all_pages

every_page = pytest.mark.parametrize(
    "page", all_pages(), ids=lambda page: str(page.path.relative_to(ROOT))
)

_GROUPS = "ops|groups|reviews|todos"
_INVOCATION = re.compile(
    rf"(?:(?:^|[;&|(] *)(?:\w+=\S+ +)*(?:\S*bin/)?|\bcelery (?:-A \S+ )?|\./dev run )onceproof( .*)"
    rf"|^((?:{_GROUPS}) [a-z].*)"
)
_PLACEHOLDER = re.compile(r"[A-Z<…]|\.\.\.")


def command_lines(page):
    yield from page.spans
    for block in page.blocks:
        lines = [line.strip() for line in block.code.replace("\\\n", " ").splitlines()]
        if block.language == "sh":
            yield from lines
        elif block.language == "console":
            yield from (line.removeprefix("$ ") for line in lines if line.startswith("$ "))


def fault_in(line):
    if (dev := re.match(r"\./dev ([a-z]+)", line)) and f"\ndef {dev[1]}(" not in dev_script():
        return f"./dev has no command {dev[1]}"
    unquoted = re.sub(r"""'[^']*'|"[^"]*"|<[^<>]+>""", "TEXT", line)
    if not (found := _INVOCATION.search(unquoted)):
        return None
    ours, *rest = re.split(r" (?:[;&|>]+|#) |;", found[1] or found[2], maxsplit=1)
    fault = _fault_in_words(main, iter(re.sub(r"[\[\]]|\\?\|", " ", ours).split()))
    return fault or (fault_in(rest[0]) if rest else None)


def _fault_in_words(command, words):
    context = click.Context(command, **command.context_settings)
    options = {name: p for p in command.get_params(context) for name in p.opts + p.secondary_opts}
    for word in words:
        if word == "--":
            break
        if re.match("--?[A-Za-z]", word):
            name, has_value, _ = word.partition("=")
            if name not in options and not context.ignore_unknown_options:
                return f"{command.name} has no option {name}"
            if isinstance(command, click.Group) and not (options[name].is_flag or has_value):
                next(words, None)
        elif isinstance(command, click.Group):
            if _PLACEHOLDER.match(word):
                break
            if (chosen := command.get_command(context, word)) is None:
                return f"{command.name} has no command {word}"
            return _fault_in_words(chosen, words)
    return None


def dev_script():
    return (ROOT / "dev").read_text()


def broken_links(page):
    for link in page.links:
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.path.parent / unquote(url.path) if url.path else page.path
        has_anchors = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchors and url.fragment not in Page(target).anchors):
            yield link


@every_page
def test_commands_exist(page):
    assert {line: fault for line in command_lines(page) if (fault := fault_in(line))} == {}


@every_page
def test_links_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("celery -A shop onceproof migrate", None),
        ("celery -A shop inspect onceproof --timeout 5", None),
        ("onceproof [-A app] <command>", None),
        ("onceproof -A shop migrat", "onceproof has no command migrat"),
        ("docker exec web celery -A shop onceproof migrate --all", "migrate has no option --all"),
        ("onceproof migrate && onceproof dem", "onceproof has no command dem"),
        ("./dev tset", "./dev has no command tset"),
    ],
)
def test_a_wrong_command_is_noticed(line, fault):
    assert fault_in(line) == fault


def test_a_broken_link_is_noticed(tmp_path):
    (path := tmp_path / "page.md").write_text(
        "## Keys, and `key=`\n[a](#keys-and-key) [b](page.md#keys) ![c](gone.png) `[d](e)`"
    )
    assert list(broken_links(Page(path))) == ["page.md#keys", "gone.png"]
