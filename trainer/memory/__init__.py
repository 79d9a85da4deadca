"""How much device memory a run needs, known before any weights are loaded.

`tracing` runs a step and the VAE on the meta device. `estimate` adds up the peak for a strategy and its settings.
`advice` searches for settings that fit a card, and `fitting` holds a run to the GPUs that it has.
"""
