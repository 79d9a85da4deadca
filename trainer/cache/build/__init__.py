"""Preprocessing: from a plan to a complete cache."""
