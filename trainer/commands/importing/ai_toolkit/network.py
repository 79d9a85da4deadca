"""ai-toolkit's `network` and `adapter` sections."""

import glob
from pathlib import Path

from trainer.commands.importing.ai_toolkit.tables import FROZEN_DENOISER, LEFTOVERS, UNETS
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.layers import UNET_TRANSFORMERS, containing, put_convolutions
from trainer.commands.importing.lycoris import OTHER_ADAPTER, put_lokr, put_rank
from trainer.commands.importing.pairs import put_controlnet
from trainer.commands.importing.refusals import Job, refuse_unsupported, unsupported

_KINDS = {"lora": "lora", "locon": "lora", "lycoris": "lora", "dora": "dora", "lokr": "lokr"}
_BLOCKS = {"z_image": "layers.*", "sd": "attentions.*", "sdxl": "attentions.*"}
_PREFIX = "transformer."


def put_adapter(draft: Draft, process: Table, train: Table, family: str) -> None:
    """Convert a ControlNet that is trained beside a frozen UNet, and refuse any other image adapter."""
    if (section := process.get("adapter")).is_off:
        refuse_unsupported(train, [FROZEN_DENOISER])
        return
    adapter = draft.section(process, "adapter", LEFTOVERS)
    kind, is_trained = adapter.get("type", str, "t2i"), adapter.get("train", bool, False)
    has_denoiser = train.get("train_unet", bool, True)
    is_alone = is_trained.value and not has_denoiser.value and not process.has("network")
    if not (kind.value == "control_net" and is_alone and family in UNETS):
        raise unsupported(process, section, Job.IMAGE_ADAPTER)
    put_controlnet(draft, adapter.get("name_or_path", Path), kind, is_trained, has_denoiser)
    rate, own = train.get("lr"), train.get("adapter_lr")
    if own.is_given and own.value != rate.value:
        own.lose("a ControlNet is trained at optimizer.lr here, which follows `lr`")


def put_network(draft: Draft, process: Table, train: Table, family: str) -> None:
    if draft.get("method") == "controlnet":
        return
    text = train.get("train_text_encoder", bool)
    if process.get("network").value is None:
        draft.put("method", "full")
        draft.notes.append("The file has no `network` section, so the whole denoiser is trained.")
        return
    network = draft.section(process, "network", LEFTOVERS)
    kind = network.get("type", str, "lora")
    if kind.value.lower() not in _KINDS:
        kind.lose(OTHER_ADAPTER)
    draft.put("method", "lora")
    draft.put("lora.kind", _KINDS.get(kind.value.lower(), "lora"), kind)
    rank = network.get(network.first("rank", "linear"), int, 4)
    alpha = network.get(network.first("linear_alpha", "alpha"), float, 1.0)
    if family not in UNETS and alpha.value != rank.value:
        alpha.value = rank.value
        draft.notes.append("lora.alpha is the rank, since ai-toolkit ignores the file's alpha for this family.")
    if draft.get("lora.kind") == "lokr":
        put_lokr(draft, rank, alpha, network.get("lokr_factor", int, -1), network.get("lokr_full_rank", bool, True))
    else:
        put_rank(draft, rank, alpha)
        network.ignore("lokr_factor", "lokr_full_rank")
    draft.copy("lora.init_from", network.get("pretrained_lora_path", Path))
    _put_targets(draft, network, family)
    if family in UNETS:
        draft.copy_if_on("lora.text_encoder", text)


def _put_targets(draft: Draft, network: Table, family: str) -> None:
    """ai-toolkit adapts every layer of the blocks, which is more than our defaults do."""
    options = draft.section(network, "network_kwargs", LEFTOVERS)
    blocks = _BLOCKS.get(family, "*transformer_blocks.*")
    conv_rank, words = network.get("conv", int), options.get("only_if_contains", list)
    network.ignore("conv", "conv_alpha", "transformer_only")  # unless carried below
    if words.value and family != "flux2":  # whose layers have other names there
        if not all(isinstance(word, str) for word in words.value):
            raise options.mistake(words, "a list of parts of layer names")
        draft.put("lora.targets", [_target(word, blocks) for word in words.value], words)
    elif family not in UNETS:
        only_blocks = network.get("transformer_only", bool, True)
        draft.put("lora.targets", [blocks if only_blocks.value else "*"], only_blocks)
    elif conv_rank.value or (draft.get("lora.kind") == "lokr" and draft.get("lora.alpha") is None):
        put_convolutions(draft, conv_rank, network.get("conv_alpha", float, conv_rank.value))
    else:
        draft.put("lora.targets", UNET_TRANSFORMERS)


def _target(word: str, blocks: str) -> str:
    if word.startswith(_PREFIX):
        return f"{glob.escape(word.removeprefix(_PREFIX))}*"
    names_a_block = any(part in word for part in ("block", "layers", "attentions"))
    return containing([word])[0] if names_a_block else f"{blocks}{glob.escape(word)}*"
