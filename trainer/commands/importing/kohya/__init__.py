"""kohya's sd-scripts. The defaults in this package are those of its argument parsers."""

from pathlib import Path
from typing import Any

from trainer.commands.importing.counting import steps_per_epoch
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.kohya.data import put_data
from trainer.commands.importing.kohya.network import put_network, put_text_encoder
from trainer.commands.importing.kohya.noise import put_noise
from trainer.commands.importing.kohya.optimizing import put_optimizing
from trainer.commands.importing.kohya.outputs import put_outputs
from trainer.commands.importing.kohya.tables import LEFTOVERS, REFUSALS, SAME_MEANING
from trainer.commands.importing.refusals import refuse_unsupported
from trainer.commands.importing.training import put_batch, put_loss, put_precision, put_text_encoder_file

_DEFAULT_STEPS = 1600
_TEXT_ENCODERS = {
    "flux": {"clip_l": "text_encoder", "t5xxl": "text_encoder_2"},
    "sd3": {"clip_l": "text_encoder", "clip_g": "text_encoder_2", "t5xxl": "text_encoder_3"},
}
_BLOCKS = 38  # of SD3.5 Large, and of FLUX.1 where kohya counts two single blocks as one


def convert(draft: Draft, document: Any) -> None:
    data = {name: document.pop(name) for name in ("general", "datasets") if name in document and "datasets" in document}
    args = draft.table(draft.files[0], "", {}, LEFTOVERS)
    for name, value in document.items():
        for inner, item in value.items() if isinstance(value, dict) else [(name, value)]:  # sections mean nothing
            args.add(inner, inner, item)
    refuse_unsupported(args, REFUSALS)
    data_only = set(args.keys) <= {"validation_seed"}
    family = None if data_only else _family(args)
    batch, samples = put_data(draft, args, data, family)
    put_batch(draft, batch, args.get("gradient_accumulation_steps", int, 1))
    if family is None:
        draft.notes.append("A data set file says nothing of the model or the training, so those have our defaults.")
        return

    draft.copy_all(args, SAME_MEANING)
    _put_model(draft, args, family)
    options = put_network(draft, args, family)
    put_precision(draft, "train.precision", args.get("mixed_precision", str))
    draft.copy_if_on("train.compile", args.get("torch_compile", bool))

    epochs, steps = args.get("max_train_epochs", int), args.get("max_train_steps", int, _DEFAULT_STEPS)
    if draft.copy_if_on("train.epochs", epochs):
        steps.ignore("kohya lets max_train_epochs overrule it")
    else:
        draft.copy_if_on("train.steps", steps)
    epoch_steps = steps_per_epoch(draft, samples)

    put_optimizing(draft, args, epoch_steps)
    put_text_encoder(draft, args, family)
    if options:  # after the optimizer, which should win if the two conflict
        ratio = options.get(options.first("loraplus_unet_lr_ratio", "loraplus_lr_ratio"), float)
        draft.copy_if_on("optimizer.lora_plus", ratio)
    put_loss(draft, args)
    put_noise(draft, args, family)
    put_outputs(draft, args, family, epoch_steps)
    if (deepspeed := args.get("deepspeed", bool)).value:
        stage = args.get("zero_stage", int, 2)
        draft.put("distributed.strategy", f"zero{stage.value}" if stage.value else "ddp", deepspeed, stage)
    args.ignore("zero_stage")
    _put_memory_options(draft, args)


def _put_memory_options(draft: Draft, args: Table) -> None:
    if fp8 := [key for key in (args.get("fp8_base", bool), args.get("fp8_base_unet", bool)) if key.value]:
        draft.put("train.quantise", "fp8", *fp8)
    if (swapped := args.get("blocks_to_swap", int)).value:
        draft.put("train.offload_blocks", min(round(swapped.value / _BLOCKS, 2), 1), swapped)
    if (full_bf16 := args.get("full_bf16", bool)).value and draft.get("method") == "lora":
        full_bf16.lose("an adapter is trained in fp32 here, which takes little memory")
    else:
        draft.copy_if_on("train.stochastic_rounding", full_bf16)


def _family(args: Table) -> str:
    """Guess the family, which kohya selects by script and not in the file. `sd` stands for SDXL too."""
    module = args.get("network_module", str, "").value
    model = args.get("pretrained_model_name_or_path", str, "").value.lower().replace("\\", "/").rpartition("/")[2]
    if module == "networks.lora":
        return "sd"
    if "sd3" in module or args.has("clip_g") or model.startswith(("sd3", "stable-diffusion-3")):
        return "sd3"
    return "flux" if "flux" in module or args.has("ae") or args.has("t5xxl") or model.startswith("flux") else "sd"


def _put_model(draft: Draft, args: Table, family: str) -> None:
    draft.copy("model.vae", args.get(args.first("ae", "vae") if family == "flux" else "vae", Path))
    for name, component in _TEXT_ENCODERS.get(family, {}).items():
        put_text_encoder_file(draft, component, args.get(name, Path))
    if (v := args.get("v_parameterization", bool)).value:
        draft.put("model.prediction_type", "v_prediction", v)
    if (zero := args.get("zero_terminal_snr", bool)).value and not v.value:
        zero.lose("it needs v_parameterization here")
    else:
        draft.copy_if_on("model.zero_terminal_snr", zero)
    if family == "sd":
        if (tokens := args.get("max_token_length", int, 75)).value > 77:
            draft.copy("model.max_tokens", tokens)
        tokens.ignore("the same as the default here")
        if (skip := args.get("clip_skip", int, 1)).value > 1 and "xl" not in draft.get("model.path").lower():
            draft.copy("model.clip_skip", skip)
            draft.notes.append("If the model is SDXL, remove model.clip_skip: kohya ignores it there.")
        skip.ignore("it changes nothing for this model")
        args.ignore("t5xxl_max_token_length", "guidance_scale")
        return
    draft.copy("model.max_tokens", args.get("t5xxl_max_token_length", int))
    if family == "flux":
        draft.copy("model.guidance", args.get("guidance_scale", float, 3.5))
    args.ignore("max_token_length", "clip_skip", "guidance_scale")
