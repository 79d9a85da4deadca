"""Estimating a training step's memory, and advice for when it runs out."""
