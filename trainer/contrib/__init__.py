"""Families that use only `trainer.plugins`, and are registered as any other package's would be."""
