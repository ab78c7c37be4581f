"""Waiting for many operations at once. Groups and chords are built on this."""
