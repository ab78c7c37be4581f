"""The states of an operation: the rules that move it, and what follows from a move."""
