"""SimpleTuner. The defaults in this package are those of its registry of fields."""

from pathlib import Path
from typing import Any

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import Table
from trainer.commands.importing.pairs import OPTIONAL, put_controlnet
from trainer.commands.importing.refusals import EDITING_NAMES, Job, by_model_name, refuse_unsupported, unsupported
from trainer.commands.importing.simpletuner.adapters import method_key, put_adapters
from trainer.commands.importing.simpletuner.data import put_data
from trainer.commands.importing.simpletuner.optimizing import put_optimizing
from trainer.commands.importing.simpletuner.outputs import put_outputs
from trainer.commands.importing.simpletuner.tables import (
    ASSISTANTS,
    CONTROLNET_FAMILIES,
    EDITORS,
    FLOW_FAMILIES,
    LEFTOVERS,
    MODEL_PATHS,
    MODELS,
    OTHER_EDITORS,
    REFUSALS,
    SAME_MEANING,
)
from trainer.commands.importing.training import put_batch, put_loss, put_precision, put_text_encoder_file

_T5_COMPONENTS = {"flux": "text_encoder_2", "sd3": "text_encoder_3"}
_QUANTISED = {"int8": "int8", "fp8": "fp8", "nf4": "nf4", "int4": "nf4"}  # before a library's name, as in int8-quanto


def convert(draft: Draft, document: Any) -> None:
    args = draft.table(draft.files[0], "", {}, LEFTOVERS)
    if isinstance(document, list):
        draft.reference_counts = OPTIONAL
        put_data(draft, args, args.file, document)
        draft.notes.append("A data backend file says nothing of the model or the training, so those have our defaults.")
        return
    for name, value in document.items():
        args.add(name.removeprefix("--"), name.removeprefix("--"), value)
    refuse_unsupported(args, REFUSALS)

    family = _put_model(draft, args)
    draft.copy_all(args, SAME_MEANING)
    file = draft.follow(args.get("data_backend_config", Path))
    put_data(draft, args, file or args.file, read_document(file)[0] if file else [{}])
    accumulation = args.get("gradient_accumulation_steps", int, 1)
    put_batch(draft, [args.get("train_batch_size", int, 4)], accumulation, args.get("num_processes", int))
    if draft.copy_if_on("train.steps", args.get("max_train_steps", int)):
        args.ignore("num_train_epochs")
    else:
        draft.copy_if_on("train.epochs", args.get("num_train_epochs", int, 1))
    put_precision(draft, "train.precision", args.get("mixed_precision", str))
    if (backend := args.get("dynamo_backend", str, "no")).value != "no":
        draft.put("train.compile", True, backend)

    put_adapters(draft, args, family)
    put_optimizing(draft, args)
    put_loss(draft, args)
    if family in FLOW_FAMILIES:
        _put_flow(draft, args)
    else:
        _put_diffusion(draft, args)
    put_outputs(draft, args)
    stored = args.get("base_model_precision", str, "")
    draft.put("train.quantise", _QUANTISED.get(stored.value.partition("-")[0]), stored)


def _put_model(draft: Draft, args: Table) -> str:
    key, path = args.get("model_family", str, ""), args.get("pretrained_model_name_or_path", Path)
    family = key.value.lower().replace("-", "_")
    flavours = MODELS.get(family, {})
    flavour = args.get("model_flavour", str, next(iter(flavours), ""))
    key.ignore("detected from the model")
    if draft.copy("model.path", path):
        flavour.ignore("the model's path overrules it")
    elif not draft.put("model.path", flavours.get(flavour.value), key, flavour) and flavour.is_given:
        flavour.lose("not a flavour that is known here; name its model in model.path")
    _put_pairing(draft, args, family, flavour.value)
    _put_assistant(draft, args, family, flavour.value)
    if family in _T5_COMPONENTS:
        put_text_encoder_file(draft, _T5_COMPONENTS[family], args.get("pretrained_t5_model_name_or_path", Path))

    vae = args.get("pretrained_vae_model_name_or_path", Path, "")
    if "sdxl" in vae.value and family != "sdxl":
        vae.ignore("SimpleTuner ignores SDXL's VAE for other families")
    else:
        draft.copy_if_on("model.vae", vae)
    if family == "flux":
        draft.copy("model.guidance", args.get("flux_guidance_value", float))
    return family


def _put_pairing(draft: Draft, args: Table, family: str, flavour: str) -> None:
    """Find out whether the job trains an editing model or a ControlNet."""
    if family == "flux2":
        draft.reference_counts = OPTIONAL
    elif (family, flavour) in EDITORS:
        draft.reference_counts = EDITORS[family, flavour]
    else:
        refuse_unsupported(args, [OTHER_EDITORS, *by_model_name(MODEL_PATHS, EDITING_NAMES)])
    if not (controlnet := args.get("controlnet", bool)).value:
        args.ignore_among("controlnet_*")
    elif (method := method_key(args)).value != "full":
        raise unsupported(args, controlnet, Job.IMAGE_ADAPTER, "For a full ControlNet, set model_type to full.")
    elif family not in CONTROLNET_FAMILIES or draft.needs_references:
        raise unsupported(args, controlnet, Job.CONTROLNET_FAMILY)
    else:
        put_controlnet(draft, args.get("controlnet_model_name_or_path", Path), controlnet, method)


def _put_assistant(draft: Draft, args: Table, family: str, flavour: str) -> None:
    """SimpleTuner trains a distilled flavour with an assistant LoRA, unless it is told not to."""
    disabled = args.get("disable_assistant_lora", bool)
    if (family, flavour) in ASSISTANTS and not disabled.value:
        repository, file = ASSISTANTS[family, flavour]
        path = args.get("assistant_lora_path", Path, repository)
        name = args.get("assistant_lora_weight_name", str, file if path.value == repository else None)
        is_whole = not name.value or path.value.endswith(".safetensors")
        draft.put("model.training_adapter", path.value if is_whole else f"{path.value}/{name.value}", path, name)
    args.ignore("disable_assistant_lora", "assistant_lora_path", "assistant_lora_weight_name")


def _put_flow(draft: Draft, args: Table) -> None:
    args.ignore("offset_noise", "noise_offset", "noise_offset_probability", "snr_gamma", "prediction_type")
    if (uniform := args.get("flow_use_uniform_schedule", bool)).value:
        draft.put("timesteps.distribution", "uniform", uniform)
        args.ignore("flow_sigmoid_scale")
    else:
        draft.copy("timesteps.logit_std", args.get("flow_sigmoid_scale", float))
    shift = args.get(args.first("flow_schedule_shift", "flux_schedule_shift"), float, 3.0)
    automatic = args.get(args.first("flow_schedule_auto_shift", "flux_schedule_auto_shift"), bool)
    if automatic.value:
        automatic.ignore("the same as the default here")
        shift.ignore("flow_schedule_auto_shift overrules it")
    else:
        draft.put("timesteps.shift", shift.value or 1.0, shift)


def _put_diffusion(draft: Draft, args: Table) -> None:
    draft.copy("model.prediction_type", args.get("prediction_type", str))
    draft.copy_if_on("model.zero_terminal_snr", args.get("rescale_betas_zero_snr", bool))
    draft.copy_if_on("loss.min_snr_gamma", args.get("snr_gamma", float))
    offset, chance = args.get("noise_offset", float, 0.1), args.get("noise_offset_probability", float, 0.25)
    if (is_on := args.get("offset_noise", bool)).value and chance.value:
        draft.put("loss.noise_offset", offset.value, is_on, offset, chance)
        if chance.value < 1:
            chance.lose("every sample gets the offset here")
    args.ignore("noise_offset", "noise_offset_probability", "offset_noise")
