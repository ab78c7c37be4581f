"""Helpers that know nothing of operations: text, serialising, waiting and background threads."""
