"""OneTrainer's adapters, and its filter of layers."""

from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.layers import containing
from trainer.commands.importing.lycoris import OTHER_ADAPTER, put_lokr, put_rank

_BLOCKS = {"blocks": ["*transformer_blocks.*"], "attn-only": ["*attn*"]}
_UNET = {"attn-mlp": ["attentions.*"], "attn-only": ["*attn*"]}
# Our targets by family and `layer_filter_preset`, besides `full`.
_PRESETS = {
    "sd": _UNET,
    "sdxl": _UNET,
    "sd3": _BLOCKS,
    "flux": _BLOCKS | {"attn-mlp": ["*attn*", "ff.net.*", "proj_mlp"]},
    "flux2": _BLOCKS,
    "qwen_image": _BLOCKS | {"attn-mlp": ["*attn*", "img_mlp.*", "txt_mlp.*"]},
    "z_image": {
        "blocks": ["layers.*"],
        "attn-only": ["layers.*.attention.*"],
        "attn-mlp": ["layers.*.attention.*", "layers.*.feed_forward.*"],
    },
}


def put_adapters(draft: Draft, args: Table, family: str) -> None:
    method = args.get("training_method", str, "FINE_TUNE")
    draft.put("method", "lora" if method.value.upper() == "LORA" else "full", method)
    if draft.get("method") == "full":
        if (words := args.get("layer_filter", str)).value:
            words.lose("a full fine-tune trains every layer here")
        args.ignore_among("peft_type dropout_probability layer_filter_* lora_* lokr_* oft_*")
        return
    kind, alpha = args.get("peft_type", str, "LORA"), args.get("lora_alpha", float, 1.0)
    if kind.value == "LOKR":
        draft.put("lora.kind", "lokr", kind)
        factor, full = args.get("lokr_decompose_factor", int, -1), args.get("lokr_full_matrix", bool)
        put_lokr(draft, args.get("lokr_dim", int, 16), alpha, factor, full)
        args.ignore_among("lora_rank lora_decompose* oft_*")
    elif kind.value == "LOHA":
        draft.put("lora.kind", "loha", kind)
        put_rank(draft, args.get("lora_rank", int, 16), alpha)
        args.ignore_among("lora_decompose_* lokr_* oft_*")
    else:
        if kind.value != "LORA":
            kind.lose(OTHER_ADAPTER)
        dora = args.get("lora_decompose", bool)
        draft.put("lora.kind", "dora" if dora.value else "lora", kind, dora)
        put_rank(draft, args.get("lora_rank", int, 16), alpha)
        if dora.value and not (axis := args.get("lora_decompose_output_axis", bool, False)).value:
            axis.lose("DoRA's magnitudes are those of the outputs here")
        args.ignore_among("lora_decompose_* lokr_* oft_*")
    draft.copy("lora.init_from", args.get("lora_model_name", Path))
    _put_targets(draft, args, family)


def _put_targets(draft: Draft, args: Table, family: str) -> None:
    """The filter decides. OneTrainer's window fills it in from the preset, which is all that some files name."""
    words = args.get(args.first("layer_filter", "lora_layers"), str, "")
    preset = args.get(args.first("layer_filter_preset", "lora_layer_preset"), str, "full")
    is_regex = args.get(args.first("layer_filter_regex", "lora_layers_regex"), bool)
    parts = [part.strip() for part in words.value.split(",")]
    preset.ignore("layer_filter spells it out")
    if words.value and not is_regex.value:
        draft.put("lora.targets", containing(parts) if all(parts) else ["*"], words)  # an empty part matches all
    elif targets := _PRESETS[family].get(preset.value):
        draft.put("lora.targets", targets, preset, words, is_regex)
    elif words.value:
        for key in (words, is_regex):
            key.lose("lora.targets takes no regular expressions; the family's default layers stand in")
    else:
        draft.put("lora.targets", ["*"], preset, is_regex)
