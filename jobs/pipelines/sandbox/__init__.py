"""What a pipeline's command can see and write, and the bubblewrap call that holds it to that."""
