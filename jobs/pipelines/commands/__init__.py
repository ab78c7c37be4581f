"""Pipelines whose steps are commands in a git worktree."""
