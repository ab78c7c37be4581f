"""Telling a live attempt from a dead one: leases, heartbeats and recovery."""
