"""Judging: from evidence to a verdict. Pure, with no I/O."""
