"""ai-toolkit's `model` section."""

from pathlib import Path

from trainer.commands.importing.ai_toolkit.tables import EDITORS, FAMILIES, MODEL_REFUSALS, UNETS
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Table
from trainer.commands.importing.refusals import EDITING_NAMES, by_model_name, refuse_unsupported

_OLDER_SWITCHES = {
    "is_v2": "sd2",
    "is_v3": "sd3",
    "is_xl": "sdxl",
    "is_flux": "flux",
    "is_vega": "vega",
    "is_ssd": "ssd",
}
_QUANTISED = {"qfloat8": "fp8", "float8": "fp8", "qint8": "int8", "int8": "int8", "uint8": "int8"}


def put_model(draft: Draft, model: Table) -> str:
    """Convert the model's files, and return its family."""
    refuse_unsupported(model, MODEL_REFUSALS)
    arch = architecture(model)
    family = FAMILIES[arch]
    if arch in EDITORS:
        draft.reference_counts, _ = EDITORS[arch]
    else:
        refuse_unsupported(model, by_model_name("name_or_path", EDITING_NAMES))
    path, extras = model.get("name_or_path", Path, ""), model.get("extras_name_or_path", Path)
    draft.copy_if_on("model.path", path)
    if extras.value in (None, path.value):
        extras.ignore()
    elif path.value.endswith(".safetensors"):
        draft.copy("model.base", extras)
    else:
        extras.lose("model.path must hold the whole pipeline, or be a single file with this as model.base")
    draft.copy("model.vae", model.get("vae_path", Path))
    draft.copy("model.training_adapter", model.get("assistant_lora_path", Path))
    if family in UNETS and (v := model.get("is_v_pred", bool)).value:
        draft.put("model.prediction_type", "v_prediction", v)
    return family


def architecture(model: Table) -> str:
    """The model's `arch`, without its variant."""
    older = next((arch for name, arch in _OLDER_SWITCHES.items() if model.get(name, bool).value), "sd1")
    return str(model.get("arch", str, older).value).lower().partition(":")[0]


def put_memory_options(draft: Draft, model: Table) -> None:
    model.ignore("qtype", "layer_offloading_transformer_percent")  # unless carried below
    if (quantize := model.get("quantize", bool)).value:
        kind = model.get("qtype", str, "qfloat8")
        ours = _QUANTISED.get(kind.value) or ("int8" if kind.value.partition("|")[0].endswith("8") else "nf4")
        if draft.put("train.quantise", ours, quantize, kind) and kind.value not in _QUANTISED:
            kind.lose(f"{ours} stands in, without any recovery adapter")
    if (offloading := model.get(model.first("layer_offloading", "auto_memory"), bool)).value:
        share = model.get("layer_offloading_transformer_percent", float, 1.0)
        draft.put("train.offload_blocks", share.value, offloading, share)
    draft.copy_if_on("train.compile", model.get("compile", bool))
