"""kohya's `network_*` keys."""

from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table, number
from trainer.commands.importing.kohya.tables import LEFTOVERS, NETWORK_KEYS
from trainer.commands.importing.layers import ATTENTION, CONTEXT_ATTENTION, UNET_TRANSFORMERS, put_convolutions
from trainer.commands.importing.lycoris import put_lycoris, put_rank

_MODULES = ("networks.lora", "networks.lora_flux", "networks.lora_sd3", "lycoris.kohya")
_JOINT = [*ATTENTION, *CONTEXT_ATTENTION]
_JOINT_BLOCK = [*_JOINT, "net.0.proj", "net.2", "norm1.linear", "norm1_context.linear"]
# kohya adapts every layer of the transformer blocks, which is more than our defaults do.
_TARGETS = {
    "sd": UNET_TRANSFORMERS,
    "sd3": _JOINT_BLOCK,
    "flux": [*_JOINT_BLOCK, "proj_mlp", "single_transformer_blocks.*.proj_out", "norm.linear"],
}


def put_network(draft: Draft, args: Table, family: str) -> Table | None:
    """Convert the adapter's keys. Returns the table of `network_args`, or None without an adapter."""
    if draft.get("method") == "controlnet":
        return None
    module = args.get("network_module", str, "networks.lora")
    if not any(map(args.has, NETWORK_KEYS)):
        draft.put("method", "full")
        draft.notes.append("The file names no network_module, so the whole denoiser is trained.")
        return None
    draft.put("method", "lora", module)
    if module.value not in _MODULES:
        module.lose("no such adapter here; a plain LoRA stands in")
    items = args.get("network_args", list, [])
    options = draft.arguments(args, items, items.value, LEFTOVERS)
    rank, alpha = args.get("network_dim", int, 4), args.get("network_alpha", float, 1)
    is_lycoris = module.value == "lycoris.kohya"
    if is_lycoris:
        put_lycoris(draft, options, rank, alpha)
        draft.copy_if_on("lora.rank_stabilised", options.get("rs_lora", bool))
    else:
        put_rank(draft, rank, alpha)
    has_weights = draft.copy("lora.init_from", args.get("network_weights", Path))
    if has_weights and args.get("dim_from_weights", bool).value:
        args.get("dim_from_weights").ignore("lora.init_from keeps its file's ranks")
    else:
        _put_targets(draft, options, family, is_lycoris=is_lycoris)
    return options


def put_text_encoder(draft: Draft, args: Table, family: str) -> None:
    """Convert the text encoder's keys. kohya trains the text encoder unless it is told not to."""
    if draft.get("method") != "lora":
        if draft.get("method") == "full" and family == "sd" and not args.has("train_text_encoder"):
            draft.notes.append("The text encoder stays as it is. For SD 1 and 2, kohya's train_db.py trains it too.")
        return
    skip, rate = args.get("network_train_unet_only", bool, False), args.get("text_encoder_lr")
    rates = _rates(args, rate)
    if skip.value or (rates and not any(rates)):
        draft.put("lora.text_encoder", False, skip if skip.value else rate)
        args.ignore("text_encoder_lr", "network_train_unet_only")
    elif family != "sd" or not draft.put("lora.text_encoder", True, skip):
        for key in (skip, rate) if rates else (skip,):
            key.lose("text encoders are adapted only for SD and SDXL here, and not with LoKr")
    else:
        if len(set(rates)) > 1:
            rate.lose("the text encoders share one rate here, the highest")
        general = args.get("learning_rate", float, 2e-6)
        if rates or not general.lost:
            value, key = (max(rates), rate) if rates else (general.value, general)
            if not args.get("unet_lr").lost or rates:
                draft.put("optimizer.text_encoder_lr", value, key)


def _rates(args: Table, key: Key) -> list[float]:
    try:
        return [number(rate) for rate in (key.value if isinstance(key.value, list) else [key.value] * key.is_given)]
    except (ValueError, OverflowError):
        raise args.mistake(key, "a number, or a list of them") from None


def _put_targets(draft: Draft, options: Table, family: str, *, is_lycoris: bool) -> None:
    preset = options.get("preset", str, "full")
    if is_lycoris and preset.value in ("attn-only", "attn-mlp"):
        attention = ATTENTION if family == "sd" else _JOINT
        draft.put("lora.targets", attention if preset.value == "attn-only" else _TARGETS[family], preset)
        options.ignore("conv_dim", "conv_alpha")
        return
    rank = draft.get("lora.rank", 16)
    alpha = draft.get("lora.alpha", rank)
    conv_rank = options.get("conv_dim", int, rank if is_lycoris else 0)
    conv_alpha = options.get("conv_alpha", float, alpha if is_lycoris else 1)
    reasons = [preset] * (preset.value == "full")
    if family != "sd" or not conv_rank.value:
        draft.put("lora.targets", _TARGETS[family], *reasons)
        options.ignore("conv_dim", "conv_alpha")
    else:
        put_convolutions(draft, conv_rank, conv_alpha, *reasons)
