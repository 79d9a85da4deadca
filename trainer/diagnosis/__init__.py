"""What is known to go wrong, as data, and recognising it in a machine or in a log."""
