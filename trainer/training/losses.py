"""The loss functions: masked squared error, pseudo-Huber, or a plug-in's."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import Tensor

from trainer.base.entry_points import check_options_are_given, load_plugin
from trainer.base.errors import UsageError
from trainer.config.schema import LossConfig

LossFn = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Maps a prediction and its target, (B, channels, *grid), masks, (B, 1, *grid), and timesteps to each loss, (B,)."""

_TIMESTEPS = 1000  # in a diffusion schedule, whose timesteps are integers


def noise_levels(timesteps: Tensor) -> Tensor:
    """From 0, which is clean, to 1."""
    return timesteps if timesteps.is_floating_point() else timesteps / _TIMESTEPS


def make_loss_fn(config: LossConfig) -> LossFn:
    is_huber, delta, plugin = config.kind == "huber", config.huber_delta, _load_plugin(config)

    def loss_fn(prediction: Tensor, target: Tensor, masks: Tensor, timesteps: Tensor) -> Tensor:
        if plugin:
            losses = plugin(prediction.float(), target, noise_levels(timesteps))
            if losses.shape != target.shape:
                raise UsageError(f"loss.plugin `{config.plugin}` should return a loss for each value of its target.")
        else:
            losses = (prediction.float() - target).square()
        if is_huber:  # the smooth form, which is the square for errors well under delta
            losses = 2 * delta * ((losses + delta**2).sqrt() - delta)
        return (losses * masks).flatten(1).mean(1)

    return loss_fn


def _load_plugin(config: LossConfig) -> Callable[..., Tensor] | None:
    if not config.plugin:
        return None
    function = load_plugin("losses", config.plugin, "loss.plugin")
    check_options_are_given(config.options, "loss.options")
    try:
        inspect.signature(function).bind("prediction", "target", "noise_levels", **config.options)
    except TypeError as error:
        raise UsageError(f"loss.options do not suit the plug-in `{config.plugin}`: {error}.") from None
    return partial(function, **config.options)
