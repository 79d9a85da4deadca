"""Which samples each step trains on, and loading them as tensors."""
