"""The loss functions: masked squared error and pseudo-Huber."""

from collections.abc import Callable

from torch import Tensor

from trainer.config.schema import LossConfig

LossFn = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps a prediction and its target, (B, channels, *grid), and masks, (B, 1, *grid), to each sample's loss, (B,)."""


def make_loss_fn(config: LossConfig) -> LossFn:
    is_huber, delta = config.kind == "huber", config.huber_delta

    def loss_fn(prediction: Tensor, target: Tensor, masks: Tensor) -> Tensor:
        losses = (prediction.float() - target).square()
        if is_huber:  # the smooth form, which is the square for errors well under delta
            losses = 2 * delta * ((losses + delta**2).sqrt() - delta)
        return (losses * masks).flatten(1).mean(1)

    return loss_fn
