"""Dividing the work among ranks: the mesh, the process group, an engine for each strategy, and shared samples."""
