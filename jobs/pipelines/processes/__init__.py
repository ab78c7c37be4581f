"""Running one program: its output, its time limit, and all that it starts."""
