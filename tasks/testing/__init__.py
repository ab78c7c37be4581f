"""What `onceproof.testing` exports."""
