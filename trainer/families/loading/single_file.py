"""A checkpoint as people download it: one file, with one component or several, under the original names."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer.base.errors import UsageError
from trainer.base.text import count, name_some
from trainer.families.loading import scaled_fp8
from trainer.families.loading.headers import Stored, open_header

log = logging.getLogger(__name__)

DENOISER_PREFIX = "model.diffusion_model."
DENOISERS = ("unet", "transformer")
ZERO_TERMINAL_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
"""Scheduler settings. Sampling must begin at the last timestep (Lin et al. 2024, sec. 3.3)."""
ZERO_REFERENCE_TIMESTEP = "__index_timestep_zero__"
"""The empty tensor by which ComfyUI's files say `zero_cond_t`."""

_QWEN3 = ("text_encoders.qwen3_4b.", "text_encoders.qwen3_8b.")
_PREFIXES = {  # by class, or else by component
    **dict.fromkeys(DENOISERS, (DENOISER_PREFIX,)),
    "vae": ("first_stage_model.", "vae."),
    "text_encoder": (
        "cond_stage_model.transformer.",
        "cond_stage_model.",
        "conditioner.embedders.0.",
        "text_encoders.clip_l.",
    ),
    "text_encoder_2": ("conditioner.embedders.1.", "text_encoders.clip_g."),
    "Mistral3ForConditionalGeneration": ("text_encoders.mistral3_24b.",),
    "Qwen2_5_VLForConditionalGeneration": ("text_encoders.qwen25_7b.",),
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3Model": _QWEN3,
    "T5EncoderModel": ("text_encoders.t5xxl.",),
    "UMT5EncoderModel": ("text_encoders.umt5xxl.",),
}
_ANY_PREFIX = ("text_encoders.", *(prefix for group in _PREFIXES.values() for prefix in group))
_MARKERS = ("v_pred", "ztsnr")
# The noise schedule's tables, which follow from the scheduler's config, and the rest of what LDM's training saved
_SPARE = re.compile(
    r"betas$|\w*alphas_cumprod|posterior_|logvar$|\w+\.(log_)?sigmas$|model_ema\.|.*(logit_scale|position_ids|text_projection\.weight)$"
    f"|{ZERO_REFERENCE_TIMESTEP}"
)
_UNUSED_PROJECTION = (
    "text_encoders.clip_l.transformer.text_projection.weight"  # neither ComfyUI nor diffusers applies it
)
_REFUSED = {
    r"lora[_.]|lokr_|hada_": "is an adapter, not a model. To start from a LoRA, set lora.init_from",
    r"^edm_": "has an EDM schedule, as Playground and CosXL do, which is not supported",
    r"vace_blocks\.|face_adapter\.|audio_injector\.": "is a Wan with video or audio input, which is not supported",
    r"addition_t_embedding": "is a layering model, which is not supported",
    r"^token_embd\.": "is a text encoder in llama.cpp's layout, which is not supported. Use its .safetensors file",
}


class Signature(NamedTuple):
    """A file is of the model `base` if its denoiser has these tensors, with these last dimensions."""

    widths: dict[str, int]
    base: str | None
    """None where models that train or sample differently have the same shapes."""
    channels: Mapping[str, int] = {}
    """The first layer's input channels. Inpainting and control models have more."""
    depths: Mapping[str, int] = {}
    """The lengths of lists of blocks. Pruned models have fewer."""
    named: str = ""
    """For a model with another's shapes, as an editor has: a pattern in the file's name, ModelSpec or empty tensors."""


class SingleFileFormat(NamedTuple):
    """How a family's single files are recognised and written."""

    signatures: tuple[Signature, ...] = ()
    """The signatures to try, in order. The first match wins."""
    layout: Callable[[str, dict[str, Tensor], dict[str, Any]], dict[str, Tensor]] | None = None
    """Renames an encoder's weights for export, given the denoiser's config. None unless the file holds them all."""


class SingleFile:
    def __init__(self, path: Path, key: str, alone: str | None = None) -> None:
        """Tensors without a known prefix belong to the component `alone`, by default the denoiser."""
        self.path, self.key, self._alone = path, key, (alone,) if alone else DENOISERS
        self._tensors, self._metadata = open_header(path, key)
        self._is_reported = False
        self._shapes = {name.removeprefix(DENOISER_PREFIX): t.shape for name, t in self._tensors.items() if t.shape}
        for pattern, reason in _REFUSED.items():
            if any(re.search(pattern, name) for name in self._tensors):
                raise UsageError(f"{key}: {path} {reason}.")

    @property
    def names(self) -> str:
        """All that the file calls itself, in lower case."""
        markers = [name for name in self._tensors if name.endswith(ZERO_REFERENCE_TIMESTEP)]
        return " ".join([self.path.name, self._metadata.get("modelspec.architecture", ""), *markers]).lower()

    def matches(self, signature: Signature) -> bool:
        widths = {name: shape[-1] for name, shape in self._shapes.items()}
        return signature.widths.items() <= widths.items() and bool(re.search(signature.named, self.names))

    def check_variant(self, signature: Signature) -> None:
        """Refuse a file that matches the signature, but is another model of that family."""
        for name, usual in signature.channels.items():
            if len(shape := self._shapes.get(name, ())) > 1 and shape[1] != usual:
                raise UsageError(
                    f"{self.key}: {self.path} takes {shape[1]} input channels, not {usual}. "
                    "It is an inpainting or control model, or edits through its channels, which is not supported."
                )
        for blocks, usual in signature.depths.items():
            depth = len({name.split(".")[1] for name in self._shapes if name.startswith(f"{blocks}.")})
            if depth not in (0, usual):
                raise UsageError(
                    f"{self.key}: {self.path} has {depth} {blocks}, and {signature.base} has {usual}. "
                    "Set model.base to the hub id or folder of its own pipeline, such as ostris/Flex.1-alpha."
                )

    @property
    def scheduler_settings(self) -> dict[str, Any]:
        """The scheduler settings that SD and SDXL fine-tunes declare, by empty tensors or in their header."""
        predicts_v = "v_pred" in self._tensors or self._metadata.get("modelspec.prediction_type") == "v"
        prediction = {"prediction_type": "v_prediction"} if predicts_v else {}
        return prediction | (ZERO_TERMINAL_SNR if "ztsnr" in self._tensors else {})

    def tensors_of(self, component: str, class_name: str) -> dict[str, Stored]:
        """A component's tensors, by their names without its prefix. Empty if the file does not hold it."""
        for prefix in _PREFIXES.get(class_name) or _PREFIXES.get(component, ()):
            found = {name.removeprefix(prefix): t for name, t in self._tensors.items() if name.startswith(prefix)}
            if not all(map(_SPARE.match, found)):
                return {name: stored for name, stored in found.items() if stored.name != _UNUSED_PROJECTION}
        if component not in self._alone:
            return {}
        own = {
            name: t for name, t in self._tensors.items() if not name.startswith(_ANY_PREFIX) and name not in _MARKERS
        }
        return {name: stored for name, stored in own.items() if component not in DENOISERS or not _SPARE.match(name)}

    def report_rest(self, classes: dict[str, str]) -> None:
        """Name the tensors that belong to none of the pipeline's components, which are given with their classes."""
        if self._is_reported:
            return
        self._is_reported = True
        taken = {stored.name for component in classes.items() for stored in self.tensors_of(*component).values()}
        rest = [name for name in self._tensors if name not in taken and name not in _MARKERS]
        if rest and self._alone != DENOISERS:
            log.info("%s: only the %s of %s is used", self.key, *self._alone, self.path)
            return
        if unknown := [name for name in rest if not (_SPARE.match(name) or scaled_fp8.is_marker(name))]:
            log.warning(
                "%s: %s has %s of no component of this pipeline, which training leaves out: %s",
                *(self.key, self.path, count(len(unknown), "tensor"), name_some(unknown, 3)),
            )
        if spare := sorted(set(rest) - set(unknown)):
            log.info("%s: %s has tensors that the model never reads: %s", self.key, self.path, name_some(spare, 3))
