"""A tour of the promises, on real workers."""
