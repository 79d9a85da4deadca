"""The commands beside training. They use the trainer, which imports none of them."""
