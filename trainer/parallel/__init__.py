"""The device mesh, process groups, and an engine for each strategy."""
