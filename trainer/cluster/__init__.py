"""Ranks, their devices, and coordination between them."""
