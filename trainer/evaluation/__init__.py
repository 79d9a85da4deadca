"""The loop's callbacks: validation, samples and snapshots."""
