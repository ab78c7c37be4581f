"""The body of a `steps` task: its steps, its waits, and undoing them."""
