"""The `onceproof` command group."""
