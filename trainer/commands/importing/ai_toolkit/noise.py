"""ai-toolkit's timestep sampling and loss."""

from trainer.commands.importing.ai_toolkit.tables import UNETS
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.refusals import Job, unsupported

_TIMESTEPS = 1000
_UNWEIGHTED = "timesteps are uniform, but the loss is not weighted by them here"
# Our distribution and shift. Without a shift, the model's own applies.
_TIMESTEP_TYPES = {
    "sigmoid": ("logit_normal", 1.0),
    "linear": ("uniform", 1.0),
    "weighted": ("uniform", 1.0),
    "shift": ("uniform", None),
    "flux_shift": ("uniform", None),
}
_PSEUDO_HUBER_DELTA = 0.01


def put_noise(draft: Draft, train: Table, family: str) -> None:
    scheduler = train.get("noise_scheduler", str, "")
    scheduler.ignore("detected from the model")
    if family not in UNETS:
        _put_flow(draft, train)
    elif scheduler.value == "flowmatch":
        raise unsupported(train, scheduler, Job.FLOW_UNET, "If the model is not SD or SDXL, set model.arch.")
    else:
        draft.copy_if_on("loss.min_snr_gamma", train.get("min_snr_gamma", float))
        train.ignore("timestep_type", "linear_timesteps", "linear_timesteps2")
    if family != "flux":
        train.ignore("bypass_guidance_embedding")
    draft.copy_if_on("loss.noise_offset", train.get("noise_offset", float))
    _put_range(draft, train)

    loss = train.get("loss_type", str, "mse")
    if loss.value == "pseudo_huber":
        draft.put("loss.kind", "huber", loss)
        draft.put("loss.huber_delta", _PSEUDO_HUBER_DELTA, loss)
    elif loss.value != "mse":
        loss.lose("the losses here are mse and huber; mse stands in")
    elif loss.is_given:
        draft.copy("loss.kind", loss)


def _put_flow(draft: Draft, train: Table) -> None:
    kind = train.get("timestep_type", str, "sigmoid")
    name = kind.value
    for switch in (train.get("linear_timesteps", bool), train.get("linear_timesteps2", bool)):
        if switch.value:
            kind.ignore()
            kind, name = switch, "weighted"
    distribution, shift = _TIMESTEP_TYPES.get(name, (None, None))
    if not draft.put("timesteps.distribution", distribution, kind):
        kind.lose("no such distribution here")
    draft.put("timesteps.shift", shift, kind)
    if name == "weighted":
        kind.lose(_UNWEIGHTED)


def _put_range(draft: Draft, train: Table) -> None:
    """The two keys index a schedule that begins at the noise."""
    first, last = train.get("min_denoising_steps", int, 0), train.get("max_denoising_steps", int, _TIMESTEPS)
    if first.value <= 0 and last.value >= _TIMESTEPS - 1:
        train.ignore("min_denoising_steps", "max_denoising_steps")
        return
    ends = [max(_TIMESTEPS - key.value, 0) / _TIMESTEPS for key in (last, first)]
    is_even = draft.get("timesteps.distribution") is None or (
        (draft.get("timesteps.distribution"), draft.get("timesteps.shift")) == ("uniform", 1)
    )
    if draft.put("timesteps.range", ends, first, last) and not is_even:
        (first if first.value else last).lose("the distribution is squeezed into timesteps.range here, not cut off")
