"""A run's way from its first step to its verdict."""
