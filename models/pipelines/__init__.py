"""The tables of todos and their runs."""
