"""Onceproof's tab in Flower."""
