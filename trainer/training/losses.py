"""From the denoiser's errors to a step's loss."""

from torch import Tensor

from trainer.config.schema import LossConfig


def sample_losses(errors: Tensor, masks: Tensor, config: LossConfig) -> Tensor:
    """One for each sample."""
    losses = errors.square()
    if config.kind == "huber":  # the smooth form, which is the square for errors well under delta
        delta = config.huber_delta
        losses = 2 * delta * ((losses + delta**2).sqrt() - delta)
    return (losses * masks).flatten(1).mean(1)
