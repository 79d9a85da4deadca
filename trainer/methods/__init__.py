"""What a run trains: a LoRA, the whole denoiser, or a ControlNet."""
