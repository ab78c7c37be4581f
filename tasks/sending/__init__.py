"""Sending: from a signature or a beat schedule to the outbox, and from there to the broker."""
