"""From a complete cache to checkpoints. Start reading at `trainer.py`."""
