"""Running a job. `guard.py` has its whole path."""
