"""The tensors that a component's config asks for, and those that a file may have or lack besides."""

import json
import re
from functools import cache
from typing import Any, NamedTuple

import diffusers
import torch

from trainer.families.loading.conversion import plain_name

# The parts of a text encoder that no caption's embedding passes through. ComfyUI's files often lack them.
_UNREAD = r"(lm_head|visual|vision_tower|multi_modal_projector)\."
_UNREAD_BY_CLASS = {"Mistral3ForConditionalGeneration": r"layers\.3\d\.|norm\."}  # FLUX.2 reads up to the 30th layer

# What files hold besides a model: a training's leftovers, constants, tokenizers, and the other half of CLIP or T5.
_SPARE = (
    r"(model_ema|loss|norm_final|vision_model|visual_projection)\.|text_projection"
    r"|(.*\.)?(position_ids|logit_scale|inv_freq|spiece_model|tekken_model|__index_timestep_zero__)$"
)
_SPARE_BY_CLASS = {
    "CLIPTextModel": r"encoder\.layers\.23\.",  # SD 2 reads the layer before OpenCLIP's last
    "T5EncoderModel": r"decoder\.",
    "UMT5EncoderModel": r"decoder\.",
    "WanTransformer3DModel": r".*\.norm_added_q\.",  # in the published image-to-video folders
}


class Slot(NamedTuple):
    name: str
    """The name in the class's state dict."""
    shape: tuple[int, ...]
    tied: tuple[str, ...]
    """The plain names of this tensor, of which a file needs only one."""


def build_on_meta_device(model_class: Any, config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        if issubclass(model_class, diffusers.ModelMixin):
            return model_class.from_config(config)
        return model_class(model_class.config_class.from_dict(config))


def slots_of(model_class: Any, config: dict[str, Any]) -> dict[str, Slot]:
    """The model's tensors, by their plain names."""
    return _slots_of(model_class, json.dumps(config))


@cache
def _slots_of(model_class: Any, config: str) -> dict[str, Slot]:
    state = build_on_meta_device(model_class, json.loads(config)).state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(plain_name(name))
    return {plain_name(name): Slot(name, tuple(t.shape), tuple(names[id(t)])) for name, t in state.items()}


def is_unread(name: str, class_name: str) -> bool:
    """Whether a file may lack this tensor of the model."""
    return re.match(f"{_UNREAD}|{_UNREAD_BY_CLASS.get(class_name, _UNREAD)}", name) is not None


def is_spare(name: str, class_name: str) -> bool:
    """Whether this tensor is known to change nothing, where the model has no place for it."""
    return re.match(f"{_SPARE}|{_UNREAD}|{_SPARE_BY_CLASS.get(class_name, _SPARE)}", name) is not None
