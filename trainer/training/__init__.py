"""From a complete cache to checkpoints."""
