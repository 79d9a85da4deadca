"""The scheduler that samples use: the model's own, or `sample.scheduler` with the model's noise schedule."""

import inspect
from typing import Any

import diffusers

from trainer.base.errors import UsageError
from trainer.config.schema import SampleConfig
from trainer.families import Family
from trainer.families.flow import FlowFamily


def create_scheduler(sample: SampleConfig, family: Family) -> Any:
    own, few = family.components.load_scheduler(), family.distilled
    name, changes = sample.scheduler or type(own).__name__, dict[str, Any]()
    if few and few.timestep_spacing:
        changes["timestep_spacing"] = few.timestep_spacing
    if name != type(own).__name__:
        if name not in family.schedulers:
            choices = ", ".join(family.schedulers)
            raise UsageError(f"sample.scheduler is {name}, which {family.name} cannot use. Choose from {choices}.")
        changes |= _same_schedule(own.config, name, family)
    settings = inspect.signature(getattr(diffusers, name)).parameters
    if own.config.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in settings:
        raise UsageError(f"sample.scheduler is {name}, which lacks this model's zero terminal SNR. Try DDIMScheduler.")
    if sample.karras_sigmas:
        if "use_karras_sigmas" not in settings or isinstance(family, FlowFamily):
            raise UsageError(f"sample.karras_sigmas is not for {name} with {family.name}. Unset it.")
        changes["use_karras_sigmas"] = True
    return getattr(diffusers, name).from_config(own.config, **changes) if changes or sample.scheduler else own


def _same_schedule(config: Any, name: str, family: Family) -> dict[str, Any]:
    """The settings that the two classes name differently, or have other defaults for."""
    if not isinstance(family, FlowFamily):
        return {"clip_sample": False} if family.latent.encoders else {}  # latents are not within [-1, 1]
    shift = config["flow_shift"] if config.get("use_flow_sigmas") else config.get("shift", 1.0)
    if name.startswith("FlowMatch"):
        return {"shift": shift}
    return {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
