"""Converting the choice of adapted layers to `lora.targets`."""

import glob
import math
from collections.abc import Iterable

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
CONTEXT_ATTENTION = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
UNET_TRANSFORMERS = [*ATTENTION, "net.0.proj", "net.2", "proj_in", "proj_out"]
_CONVS = ["conv1", "conv2", "downsamplers.0.conv", "upsamplers.0.conv"]
_RESNET_REST = ["conv_shortcut", "time_emb_proj"]


def containing(words: Iterable[str]) -> list[str]:
    """The targets for the layers whose names contain one of the words."""
    return [f"*{glob.escape(word)}*" for word in words]


def put_convolutions(draft: Draft, conv_rank: Key, conv_alpha: Key, *keys: Key) -> None:
    """Adapt a UNet's ResNet blocks besides its transformers, as LoCon does."""
    draft.put("lora.targets", [*UNET_TRANSFORMERS, *_CONVS, *_RESNET_REST], conv_rank, conv_alpha, *keys)
    rank, alpha = draft.get("lora.rank", 16), draft.get("lora.alpha")
    if alpha is None:  # a LoKr with full matrices
        return
    if conv_rank.value != rank:
        draft.put("lora.ranks", dict.fromkeys(_CONVS, conv_rank.value), conv_rank)
    if not math.isclose((conv_alpha.value or conv_rank.value) / conv_rank.value, alpha / rank):
        conv_alpha.lose("convolutions have the same scale, alpha / rank, as the other layers here")
