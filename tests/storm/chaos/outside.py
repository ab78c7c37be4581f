"""The world outside Onceproof: append-only files, which no fault of the storm can reach."""

import mmap
import secrets
from pathlib import Path

from support.ledger import Ledger


class Outside:
    def __init__(self, folder):
        self.provider = _ledger(Path(folder) / "provider")
        # Who began and ended what, and what callers were told.
        self.diary = _ledger(Path(folder) / "diary")

    def apply(self, name, idempotency_key=None):
        """The provider drops repeats: calls with one idempotency key count as one effect."""
        self.provider.record(name, effect=idempotency_key or secrets.token_hex(8))

    def was_applied(self, name):
        effects = self.provider.folder / "effects"
        if not effects.exists() or not effects.stat().st_size:
            return False
        with effects.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            return text.rfind(f'"{name}"'.encode()) >= 0


def _ledger(folder):
    folder.mkdir(exist_ok=True)
    return Ledger(folder)
