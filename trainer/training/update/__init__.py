"""Changing the weights: the optimizer, their moving average, and knowing which step they hold."""
