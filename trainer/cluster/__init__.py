"""Ranks, devices, and how they work together."""
