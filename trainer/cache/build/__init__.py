"""Preprocessing: from the sources to a complete cache."""
