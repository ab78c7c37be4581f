"""Reads what a verifier reports, quickly and in bounded memory, whatever is in the file."""
