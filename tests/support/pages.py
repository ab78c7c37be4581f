"""The manual's pages, taken apart into code, links and headings."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]

_FENCE = re.compile(
    r"(?:^ *<!-- from: (?P<source>\S+) -->\s*\n)?"
    r"^ *(?P<ticks>`{3,}|~{3,})(?P<language>[^\n`]*)\n(?P<code>.*?)^ *(?P=ticks) *$",
    re.MULTILINE | re.DOTALL,
)
_SPAN = re.compile(r"(`+)((?:[^`\n]|\n(?!\n))+?)\1")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int  # of its first line of code
    source: str | None  # the file that it is an excerpt of


@dataclass(frozen=True)
class Page:
    path: Path

    @cached_property
    def text(self):
        return self.path.read_text()

    @cached_property
    def blocks(self):
        return [
            Block(
                fence["language"].strip(),
                dedent(fence["code"]),
                self.text.count("\n", 0, fence.start("code")) + 1,
                fence["source"],
            )
            for fence in _FENCE.finditer(self.text)
        ]

    @property
    def program(self):
        """The blocks that run, in order."""
        return [b for b in self.blocks if b.language in ("python", "sql") and not b.source]

    @cached_property
    def prose(self):
        return _FENCE.sub("", self.text)

    @property
    def spans(self):
        return [" ".join(span.split()) for _, span in _SPAN.findall(self.prose)]

    @property
    def links(self):
        text = _SPAN.sub("code", self.prose)
        found = re.findall(
            r'\]\(([^)\s]+)|(?:src|href)="([^"]+)"|^\[[^\]]+\]: (\S+)', text, re.MULTILINE
        )
        return ["".join(forms) for forms in found]

    @property
    def anchors(self):
        """As GitHub makes them."""
        anchors = []
        for heading in re.findall(r"^#+ (.*)", self.prose, re.MULTILINE):
            plain = re.sub(r"\]\([^)]*\)|[^\w\- ]", "", heading.strip().lower())
            anchors.append(plain.replace(" ", "-"))
        repeats = {f"{a}-{n}" for a in anchors for n in range(1, anchors.count(a))}
        return {*anchors, *repeats}


def all_pages():
    patterns = ("*.md", "docs/**/*.md", "examples/**/*.md", "benchmarks/*.md")
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return [Page(path) for path in paths if ".pytest_cache" not in path.parts]
