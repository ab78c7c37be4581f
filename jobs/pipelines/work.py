"""What a pipeline's own functions return."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Work:
    """A worker's claim of what it did. The runtime records it, and hashes each of `files`."""

    summary: str = ""
    data: Any = field(default_factory=dict)
    files: Sequence[str | os.PathLike[str]] = ()


@dataclass(frozen=True)
class Check:
    """One thing that a verifier or a rule looked at. `passed` must be a real boolean."""

    name: str
    passed: bool
    detail: str = ""
