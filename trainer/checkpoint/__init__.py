"""Checkpoints and the output folder: their format, saving, resuming and selecting."""
