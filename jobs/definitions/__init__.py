"""What a guarded task declares: its key, its effect and its options."""
