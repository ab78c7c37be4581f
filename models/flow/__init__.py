"""Gates, and what waits at them."""
