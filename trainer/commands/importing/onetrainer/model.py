"""OneTrainer's model, which has a section for each part of every family."""

from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table, inherited
from trainer.commands.importing.onetrainer.tables import (
    DENOISER_REFUSALS,
    FROZEN_LEFTOVERS,
    LEFTOVERS,
    TIME_UNITS,
    UNETS,
)
from trainer.commands.importing.refusals import refuse_unsupported

_TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
_TEXT_ENCODER_COUNTS = {"sdxl": 2, "flux": 2, "sd3": 3}
_TOKEN_LIMITS = {"flux": ("text_encoder_2_sequence_length", 77), "flux2": ("text_encoder_sequence_length", 512)}
_QUANTISED = {"FLOAT_8": "fp8", "FLOAT_W8A8": "fp8", "INT_8": "int8", "INT_W8A8": "int8", "NFLOAT_4": "nf4"}


def put_model(draft: Draft, args: Table, family: str) -> Table:
    """Convert the model's files and settings, and return the denoiser's section."""
    name = "unet" if family in UNETS else args.first("transformer", "prior")  # `prior` in older files
    denoiser = draft.section(args, name, LEFTOVERS)
    refuse_unsupported(denoiser, DENOISER_REFUSALS)
    default = "stable-diffusion-v1-5/stable-diffusion-v1-5" if family == "sd" else None
    base = args.get("base_model_name", Path, default)
    has_own_file = draft.copy("model.path", denoiser.get("model_name", Path))
    draft.copy("model.base" if has_own_file else "model.path", base)
    vae = draft.section(args, "vae", FROZEN_LEFTOVERS)
    draft.copy("model.vae", vae.get("model_name", Path))
    vae.ignore("train")

    if family in _TOKEN_LIMITS:
        key, tokens = _TOKEN_LIMITS[family]
        draft.copy("model.max_tokens", args.get(key, int, tokens))
        if (guidance := denoiser.get("guidance_scale", float, 1)).value != 1:
            draft.copy("model.guidance", guidance)
    denoiser.ignore("guidance_scale")
    if family == "sd" and (skip := args.get("text_encoder_layer_skip", int)).value:
        draft.put("model.clip_skip", skip.value + 1, skip)
    _check_stop(args, denoiser, 0)
    return denoiser


def put_text_encoders(draft: Draft, args: Table, family: str, rate_scale: float) -> None:
    """OneTrainer trains the text encoders unless it is told not to."""
    names = _TEXT_ENCODERS[: _TEXT_ENCODER_COUNTS.get(family, 1)]
    encoders = [draft.section(args, name, FROZEN_LEFTOVERS) for name in names]
    dropouts = [encoder.get("dropout_probability", float, 0) for encoder in encoders]
    draft.put_shared("captions.dropout", [(key.value, key) for key in dropouts])
    switches = [encoder.get("train", bool, True) for encoder in encoders]
    chosen = [key for key in switches if key.value]
    if chosen and family in UNETS and draft.get("method") == "lora" and draft.put("lora.text_encoder", True, *chosen):
        for key in switches:
            if not key.value:
                key.lose("both text encoders are adapted here, or neither")
        trained = [encoder for encoder, key in zip(encoders, switches, strict=True) if key.value]
        rates = [inherited((encoder, args), "learning_rate", float, 3e-6) for encoder in trained]
        draft.put_shared("optimizer.text_encoder_lr", [(key.value * rate_scale, key) for key in rates if not key.lost])
        for encoder in trained:
            _check_stop(args, encoder, 30)
    else:
        for key in chosen:
            key.lose("text encoders are trained only as a LoRA of SD or SDXL, and not with LoKr")
    for encoder in encoders:
        if not (included := encoder.get("include", bool, True)).value:
            included.lose("every text encoder of the model is used here")
        encoder.ignore("learning_rate", "stop_training_after", "stop_training_after_unit")


def put_memory_options(draft: Draft, args: Table, denoiser: Table) -> None:
    stored = denoiser.get("weight_dtype", str, "FLOAT_32")
    if stored.is_off:  # in older files, which have one type for all parts
        stored.ignore()
        stored = args.get("weight_dtype", str, "FLOAT_32")
    stored.value = stored.value.strip().upper()
    if ours := _QUANTISED.get(stored.value.removesuffix("_COMPRESSED")):
        draft.put("train.quantise", ours, stored)
    elif stored.value.startswith("GGUF"):
        stored.lose("GGUF is widened to bf16 here; see train.quantise")
    elif draft.get("method") == "full" and stored.value == "BFLOAT_16":
        if draft.get("optimizer.name") == "adamw" and draft.get("train.precision") == "bf16":
            draft.put("train.stochastic_rounding", True, stored)
        else:
            stored.lose("trained weights are fp32 here, which takes more memory; see train.stochastic_rounding")

    # Older files have one key for all parts, which also turns offloading on.
    mode = inherited((denoiser, args), "gradient_checkpointing", object, True)
    draft.put("train.gradient_checkpointing", not mode.is_off, mode)
    is_older = mode.value == "CPU_OFFLOADED"
    share = args.get("layer_offload_fraction", float) if is_older else denoiser.get("offload_fraction", float)
    draft.copy_if_on("train.offload_blocks", share)
    args.ignore("layer_offload_fraction", *["enable_activation_offloading"] * (not is_older))
    draft.copy_if_on("train.compile", args.get("compile", bool))


def _check_stop(args: Table, part: Table, default_epochs: int) -> None:
    after = part.get("stop_training_after", int, default_epochs)
    unit = part.choice("stop_training_after_unit", TIME_UNITS, "EPOCH" if default_epochs else "NEVER")
    is_after_the_end = unit.value == "EPOCH" and after.value >= args.get("epochs", int, 100).value
    if after.value and unit.value != "NEVER" and not is_after_the_end:
        after.lose("whatever is trained is trained for the whole run here")
    part.ignore("stop_training_after", "stop_training_after_unit")
