"""Where a commit's submodules come from."""

import re

from .git import GITLINK, Git


def commits_in(git: Git, commit: str) -> dict[str, str]:
    """The commit that each submodule is at, by its path."""
    entries = git("ls-tree", "-r", "-d", "-z", commit).split("\0")
    links = (entry.split("\t", 1) for entry in entries if entry.startswith(GITLINK))
    return {path: facts.split()[2] for facts, path in links}


def addresses_in(git: Git, commit: str, repo: str) -> dict[str, str]:
    """By path, as the commit's `.gitmodules` has them, without those that git would not fetch."""
    listed = git.answer("config", "-z", "--no-includes", f"--blob={commit}:.gitmodules", "--list")
    modules: dict[str, dict[str, str]] = {}
    for key, _, value in (entry.partition("\n") for entry in (listed or "").split("\0")):
        name, _, setting = key.rpartition(".")
        modules.setdefault(name, {})[setting] = value
    wanted = (
        m for m in modules.values() if {"path", "url"} <= set(m) and m.get("update") != "none"
    )
    addresses = {module["path"]: resolve(module["url"], repo) for module in wanted}
    return {path: address for path, address in addresses.items() if _is_allowed(address, repo)}


def resolve(address: str, repo: str) -> str:
    """An address that begins with ./ or ../ is relative to the repository's own."""
    if not address.startswith(("./", "../")):
        return address
    base = repo.rstrip("/")
    while address.startswith(("./", "../")):
        step, _, address = address.partition("/")
        if step == "..":
            base = re.sub(r"/?[^/:]*$", "", base, count=1)
    return f"{base}{'' if base.endswith(':') else '/'}{address}"


def _is_allowed(address: str, repo: str) -> bool:
    # A repository elsewhere must not be able to name this host's folders.
    if address.startswith(("/", "file://")):
        return repo.startswith(("/", "file://"))
    return re.match(r"\w[^/:]*:(?!:)", address) is not None
