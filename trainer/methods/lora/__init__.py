"""Adapters: adding them to a model, running them, and reading them from files."""
