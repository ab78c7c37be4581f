"""Sends as `durable=False` does, so that the worker is the first to see the call."""

from unittest import mock


def straight(signature):
    with mock.patch.object(signature.type, "durable", False):
        return signature.apply_async()
