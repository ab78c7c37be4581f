"""One module per table, with its guarded statements. Nothing here commits."""
