"""Checks before a run, and failure detection during it."""
