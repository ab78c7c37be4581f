"""Private names of other libraries stay in one folder, and a worker misses them at its start."""

import ast
from pathlib import Path

import pytest

from onceproof import SetupError
from onceproof.tasks.patches import required

ROOT = Path(__file__).parents[3]
LIBRARIES = ("celery", "kombu", "billiard", "psycopg")


def test_the_installed_versions_have_all_that_is_needed():
    assert required.NEEDED
    required.check()


def test_a_missing_part_is_named_with_what_it_would_cost(monkeypatch):
    monkeypatch.delattr("kombu.transport.redis.QoS.restore_by_tag")
    with pytest.raises(SetupError, match=r"Kombu 5\..* has no .*restore_by_tag.*be given back"):
        required.check()


def test_a_worker_refuses_to_start_on_a_celery_that_renamed_a_part(sandbox):
    (sandbox.folder / "renamed.py").write_text(
        "from celery.worker.request import Request\n"
        "del Request._announce_revoked\n"
        "from apps.shop import app\n"
    )
    ended = sandbox.run("celery", "-A", "renamed", "worker")
    assert ended.returncode == 1
    assert "_announce_revoked, without which a revoked call would run" in ended.stderr
    assert "Traceback" not in ended.stderr


def private_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] in LIBRARIES and any(part.startswith("_") for part in parts):
                    yield ".".join(parts)


def test_only_the_patches_import_private_modules():
    """Ruff's SLF rule does the same for attributes."""
    sources = [p for layer in ("tasks", "jobs", "models") for p in (ROOT / layer).rglob("*.py")]
    assert {path.parent.name for path in sources if any(private_imports(path))} == {"patches"}
