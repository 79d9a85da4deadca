"""Benchmarks and generators of docs. Run them from the checkout, as `python -m tools.<name>`."""
