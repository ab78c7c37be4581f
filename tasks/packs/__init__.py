"""A worker opens a pack, and runs its members as if each had come alone."""
