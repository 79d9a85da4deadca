"""Commands that look at a model and its data without training."""
