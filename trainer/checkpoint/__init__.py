"""Checkpoints, and the output folder that holds them. `training/resume.py` decides which one a run goes on from."""
