"""What workers say of themselves: their attempts, messages, queues and chores."""
