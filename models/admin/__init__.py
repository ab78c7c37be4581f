"""What operators read and erase, across the tables."""
