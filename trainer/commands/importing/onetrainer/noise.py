"""OneTrainer's timestep sampling and loss."""

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.onetrainer.tables import UNETS

_DISTRIBUTIONS = {"UNIFORM": "uniform", "LOGIT_NORMAL": "logit_normal", "HEAVY_TAIL": "mode", "COS_MAP": "cosmap"}
_FIXED_SHIFT = (*UNETS, "sd3")  # for which OneTrainer ignores dynamic_timestep_shifting


def put_noise(draft: Draft, args: Table, family: str) -> None:
    kind = args.get("timestep_distribution", str, "UNIFORM")
    weight, bias = args.get("noising_weight", float, 0.0), args.get("noising_bias", float, 0.0)
    if not draft.put("timesteps.distribution", _DISTRIBUTIONS.get(kind.value), kind):
        kind.lose("no such distribution here; the family's default stands in")
    elif kind.value == "LOGIT_NORMAL":
        draft.copy("timesteps.logit_mean", bias)
        draft.put("timesteps.logit_std", weight.value + 1, weight)
    elif kind.value == "HEAVY_TAIL":
        draft.copy("timesteps.mode_scale", weight)
    args.ignore("noising_weight", "noising_bias", "timestep_shift")

    shift, dynamic = args.get("timestep_shift", float, 1.0), args.get("dynamic_timestep_shifting", bool)
    if family in _FIXED_SHIFT or not dynamic.value:
        draft.copy("timesteps.shift", shift)
    dynamic.ignore("without timesteps.shift, the shift follows the image's size")
    lowest, highest = args.get("min_noising_strength", float, 0.0), args.get("max_noising_strength", float, 1.0)
    if (lowest.value, highest.value) == (0, 1):
        args.ignore("min_noising_strength", "max_noising_strength")
    else:
        draft.put("timesteps.range", [lowest.value, highest.value], lowest, highest)
        if draft.get("timesteps.shift") != 1:
            (lowest if lowest.value else highest).lose("the range is applied after the shift here, not before it")
    draft.copy_if_on("loss.noise_offset", args.get("offset_noise_weight", float))
    if family in UNETS:
        _put_prediction(draft, args)
    args.ignore_among("force_*_prediction rescale_noise_scheduler_to_zero_terminal_snr")


def put_loss(draft: Draft, args: Table, family: str) -> None:
    mse, huber = args.get("mse_strength", float, 1.0), args.get("huber_strength", float, 0.0)
    if huber.value and not mse.value:
        draft.put("loss.kind", "huber", huber, mse)
        draft.copy("loss.huber_delta", args.get("huber_delta", float, 1.0))
    for strength in (mse, huber):
        if strength.value not in (0, 1):
            strength.lose("the loss is either mse or huber here, and has no factor")
    args.ignore("mse_strength", "huber_delta", "loss_weight_strength")
    weighting = args.get("loss_weight_fn", str, "CONSTANT")
    if weighting.value == "MIN_SNR_GAMMA" and family in UNETS:
        gamma = args.get("loss_weight_strength", float, 5.0)
        draft.put("loss.min_snr_gamma", gamma.value, weighting, gamma)


def _put_prediction(draft: Draft, args: Table) -> None:
    zero, v = args.get("rescale_noise_scheduler_to_zero_terminal_snr", bool), args.get("force_v_prediction", bool)
    if zero.value or v.value:
        draft.put("model.prediction_type", "v_prediction", zero if zero.value else v)
        draft.copy_if_on("model.zero_terminal_snr", zero)
    elif (epsilon := args.get("force_epsilon_prediction", bool)).value:
        draft.put("model.prediction_type", "epsilon", epsilon)
