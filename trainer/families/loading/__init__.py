"""A model's files: on the hub, in a diffusers folder or in a single file."""
