"""Telling which trainer a file is for, by keys that no other trainer has. `learning_rate` and its like say nothing."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.files import Document, Syntax

_SIMPLETUNER = r"(--)?(model_family|model_flavour|data_backend_config|lycoris_config)|--(model_type|lora_type)"
_ONETRAINER = (
    r"concept_file_name|sample_definition_file_name|output_model_(destination|format)|learning_rate_scheduler"
    r"|optimizer_defaults|layer_filter_preset"
)
_ONETRAINER_COMMON = {"__version", "training_method", "model_type", "base_model_name", "workspace_dir", "concepts"}
_KOHYA = (
    r"network_(module|dim|alpha|args|weights)|reg_data_dir|in_json|optimizer_args|save_model_as|enable_bucket"
    r"|token_string|cond_emb_dim"
)
# diffusers' scripts and others have these too, but only kohya reads them from a TOML file.
_KOHYA_IN_TOML = r"pretrained_model_name_or_path|train_data_dir|dataset_config|optimizer_type|max_train_epochs"
_KOHYA_COMMON = r"(network_|max_train_|train_|optimizer_|lr_|save_)\w+|learning_rate|output_(dir|name)|seed"
# These share many keys with kohya, so they are looked for first.
_LOOKALIKES = {
    "a config of Musubi Tuner": r"dit|(image|video)_(directory|jsonl_file)",
    "a config of diffusion-pipe": r"micro_batch_size_per_gpu|pipeline_stages|enable_ar_bucket",
    "a config of LoRA Easy Training Scripts": r"general_args",
    "the kohya_ss GUI's file of default values": r"models_dir|accelerate_launch",
}


def detect_trainer(file: Path, document: Document, syntax: Syntax) -> str:
    trainer = _owner_of_list(document) if isinstance(document, list) else _owner(file, document, syntax)
    if not trainer:
        raise UsageError(
            f"{file} is neither a config nor a data file of kohya, SimpleTuner, ai-toolkit or OneTrainer. "
            "`steadytune init` writes a new config."
        )
    return trainer


def _owner(file: Path, document: dict[str, Any], syntax: Syntax) -> str | None:
    if "process" in _names(document.get("config")):
        return "ai-toolkit"
    if syntax != "TOML" and _is_ours(document):
        raise UsageError(f"{file} is a SteadyTune config already. Pass it to `steadytune run --config`.")
    if syntax == "YAML":
        return None
    if syntax == "JSON" and (_has(_ONETRAINER, document) or len(_ONETRAINER_COMMON & set(document)) > 1):
        return "OneTrainer"
    if _has(_SIMPLETUNER, document):
        return "SimpleTuner"
    return "kohya" if _is_kohya(file, document, syntax) else None


def _is_ours(document: dict[str, Any]) -> bool:
    has_model = "output_dir" in document and "path" in _names(document.get("model"))
    return has_model or "sources" in _names(document.get("data"))


def _is_kohya(file: Path, document: dict[str, Any], syntax: Syntax) -> bool:
    names = {*document, *(name for section in document.values() for name in _names(section))}
    for lookalike, pattern in _LOOKALIKES.items():
        if _has(pattern, names):
            raise UsageError(f"{file} is {lookalike}, which is not imported. `steadytune init` writes a new config.")
    if "subsets" in _names(document.get("datasets")):
        return True
    if syntax == "TOML":
        is_common = bool(names) and all(re.fullmatch(_KOHYA_COMMON, name) for name in names)
        return is_common or _has(f"{_KOHYA}|{_KOHYA_IN_TOML}", names)
    if _has(_KOHYA, document):
        raise UsageError(
            f"{file} holds the kohya_ss GUI's own settings. Import the TOML that the GUI writes into the output "
            "folder when it starts training, or on `Print training command`."
        )
    return False


def _owner_of_list(items: list[Any]) -> str | None:
    names = _names(items)
    if "dataset_type" in names or (
        {"id", "type"} & names and _has("instance_data_dir|dataset_name|aws_\\w+|csv_\\w+", names)
    ):
        return "SimpleTuner"
    is_concepts = "path" in names and _has("enabled|balancing|include_subdirectories|__version", names)
    is_samples = "prompt" in names and _has("diffusion_steps|random_seed|__version", names)
    return "OneTrainer" if is_concepts or is_samples else None


def _names(value: object) -> set[str]:
    """The keys of a section, or of all sections in a list."""
    sections = value if isinstance(value, list) else [value]
    return {name for section in sections if isinstance(section, dict) for name in section}


def _has(pattern: str, names: Iterable[str]) -> bool:
    return any(re.fullmatch(pattern, name) for name in names)
