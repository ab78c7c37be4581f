"""Proof: todos, runs, evidence and the judge."""
