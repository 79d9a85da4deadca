"""kohya's timestep sampling and loss weighting, which differ by family."""

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table

_TIMESTEPS = 1000
_FLOW_KEYS = (
    *("timestep_sampling", "sigmoid_scale", "discrete_flow_shift", "training_shift", "model_prediction_type"),
    *("weighting_scheme", "logit_mean", "logit_std", "mode_scale"),
)


def put_noise(draft: Draft, args: Table, family: str) -> None:
    args.ignore(*_FLOW_KEYS, "min_timestep", "max_timestep", "min_snr_gamma", "noise_offset")  # unless carried below
    if not args.get("multires_noise_iterations").value:
        args.ignore("multires_noise_discount")
    if family == "flux":
        _put_flux(draft, args)
        return
    lowest, highest = args.get("min_timestep", int, 0), args.get("max_timestep", int, _TIMESTEPS)
    if (lowest.value, highest.value) != (0, _TIMESTEPS):
        draft.put("timesteps.range", [lowest.value / _TIMESTEPS, highest.value / _TIMESTEPS], lowest, highest)
    if family == "sd3":
        _put_density(draft, args, sign=1)
        draft.copy("timesteps.shift", args.get("training_shift", float, 1.0))
    else:
        draft.copy_if_on("loss.min_snr_gamma", args.get("min_snr_gamma", float))
        draft.copy_if_on("loss.noise_offset", args.get("noise_offset", float))


def _put_flux(draft: Draft, args: Table) -> None:
    sampling, shift = args.get("timestep_sampling", str, "sigma"), args.get("discrete_flow_shift", float, 3.0)
    if sampling.value == "sigma":
        _put_density(draft, args, sampling, sign=-1)  # it indexes a schedule that begins at the noise
    elif sampling.value == "uniform":
        draft.put("timesteps.distribution", "uniform", sampling)
    elif sampling.value in ("sigmoid", "shift", "flux_shift"):
        draft.put("timesteps.distribution", "logit_normal", sampling)
        draft.copy("timesteps.logit_std", args.get("sigmoid_scale", float))
    else:
        sampling.lose("no such distribution here")
    if sampling.value in ("sigma", "shift"):
        draft.copy("timesteps.shift", shift)
    elif sampling.value in ("uniform", "sigmoid"):
        draft.put("timesteps.shift", 1.0, sampling)
    if (prediction := args.get("model_prediction_type", str, "sigma_scaled")).value != "raw":
        prediction.lose("the loss is always on the velocity here, which is kohya's `raw`")
    _lose_weighting(args)


def _put_density(draft: Draft, args: Table, *keys: Key, sign: int) -> None:
    scheme = args.get("weighting_scheme", str, "uniform")
    distribution = scheme.value if scheme.value in ("logit_normal", "mode") else "uniform"
    draft.put("timesteps.distribution", distribution, scheme, *keys)
    if scheme.value == "logit_normal":
        mean = args.get("logit_mean", float, 0)
        draft.put("timesteps.logit_mean", sign * mean.value or 0, mean)
        draft.copy("timesteps.logit_std", args.get("logit_std", float))
    elif scheme.value == "mode":
        draft.copy("timesteps.mode_scale", args.get("mode_scale", float))
    _lose_weighting(args)


def _lose_weighting(args: Table) -> None:
    scheme = args.get("weighting_scheme", str, "uniform")
    if scheme.value not in ("logit_normal", "mode", "uniform", "none"):
        scheme.lose("the only weighting here is loss.min_snr_gamma")
