"""Paths as text, since a sandbox compares hundreds of them before each command."""

import os
from collections.abc import Iterable

# What every command reads.
SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/sys"),
    *("/nix/store", "/gnu/store", "/snap", "/var/lib/ca-certificates"),
)
_MOST_LINKS = 40


def is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def holder(path: str, folders: Iterable[str]) -> str | None:
    """One of `folders` that is the path, or holds it."""
    return next((folder for folder in folders if is_in(path, folder)), None)


def overlap(path: str, others: Iterable[str]) -> str | None:
    return next((other for other in others if is_in(path, other) or is_in(other, path)), None)


def follow(path: str) -> tuple[str, dict[str, str]]:
    """The real path, and each symbolic link on the way there with its text."""
    real, ahead, followed = "/", path.split("/")[::-1], 0
    links: dict[str, str] = {}
    while ahead and followed <= _MOST_LINKS:
        name = ahead.pop()
        if name in ("", ".", ".."):
            real = os.path.dirname(real) if name == ".." else real
            continue
        step = f"{real.rstrip('/')}/{name}"
        try:
            links[step] = target = os.readlink(step)
        except OSError:
            real = step
            continue
        real = "/" if target.startswith("/") else real
        ahead += target.split("/")[::-1]
        followed += 1
    return real, links
