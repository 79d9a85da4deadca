"""Finding and reading the LoRA files that a config or a command names."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from trainer.base import activity
from trainer.base.digests import digest_bytes
from trainer.base.errors import UsageError
from trainer.base.text import count, parse_json
from trainer.config import Config
from trainer.families import Family
from trainer.families.loading.repository import fetch_file, is_single_file
from trainer.families.lora import DOWN, UP, Adapter, Lora, flat_layout
from trainer.methods.lora.lokr import METADATA_KEY
from trainer.methods.lora.parsing import parse_tensors
from trainer.storage import LocalLocation, Location, is_url, local_path
from trainer.storage.safetensors_header import read_header

log = logging.getLogger(__name__)

DIFFUSERS_FILE, COMFY_FILE = "pytorch_lora_weights.safetensors", "lora.comfy.safetensors"
_PEFT_FILE, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def is_adapter_file(config: Config, path: str) -> bool:
    file = _locate(config, path, "--checkpoint")
    signs = rb"lora(\d|_linear_layer)?[._](up|B)|lokr_|hada_"
    return not isinstance(file, LocalLocation) or bool(re.search(signs, read_header(file)))


def check_lora_files(config: Config, family: Family, *, is_resuming: bool = False) -> None:
    """Refuse a file that does not fit, and say what is left out of one that does. Later reads say nothing."""
    if not is_resuming:
        ranks = {adapter.rank for adapter in initial_lora(config, family, quiet=False).values()}
        if ranks - {config.lora.rank} and "rank" in config.lora.model_fields_set:
            kept = " and ".join(map(str, sorted(ranks)))
            log.warning(
                "The layers of lora.init_from keep their rank %s, though lora.rank is %d.", kept, config.lora.rank
            )
    training_lora(config, family, quiet=False)


def initial_lora(config: Config, family: Family, *, quiet: bool = True) -> dict[str, Adapter]:
    path, with_text = config.lora.init_from if config.method == "lora" else None, config.lora.text_encoder
    return read_lora(config, family, path, "lora.init_from", with_text=with_text, quiet=quiet) if path else {}


def training_lora(config: Config, family: Family, *, quiet: bool = True) -> dict[str, Adapter]:
    path = config.model.training_adapter
    return read_lora(config, family, path, "model.training_adapter", with_text=False, quiet=quiet) if path else {}


def training_lora_digest(config: Config) -> str | None:
    path = config.model.training_adapter
    return path and digest_bytes(_locate(config, path, "model.training_adapter").read())


def read_lora(
    config: Config, family: Family, path: str, key: str, *, with_text: bool, quiet: bool = False
) -> dict[str, Adapter]:
    file = _locate(config, path, key)
    with activity.phase("reading the LoRA"):
        settings = _peft_settings(config, family, path, key) if path.endswith(_PEFT_FILE) else None
        return parse_lora(family, file.read(), f"{key}: {file}", settings, with_text=with_text, quiet=quiet)


def relay_lora(read: Callable[[], Lora], relay: Callable[[Callable[[], bytes]], bytes]) -> dict[str, Adapter]:
    """Read a LoRA on one rank and send it to the others, so that only that rank needs the file."""
    tensors = safetensors.torch.load(relay(lambda: safetensors.torch.save(flat_layout(read()))))
    layers = [name.removesuffix(UP) for name in sorted(tensors) if name.endswith(UP)]
    return {layer: Adapter(tensors[layer + DOWN], tensors[layer + UP]) for layer in layers}


def parse_lora(
    family: Family,
    data: bytes,
    origin: str,
    settings: dict[str, Any] | None = None,
    *,
    with_text: bool = False,
    quiet: bool = False,
) -> dict[str, Adapter]:
    """A file's adapters. `settings` stand in for those that diffusers keeps in the header."""
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError as error:
        raise UsageError(f"Cannot read {origin}. Is its download complete? {error}") from None
    metadata = json.loads(read_header(data)).get("__metadata__") or {}
    settings = settings or _mapping(metadata.get(METADATA_KEY, "{}"), f"the {METADATA_KEY} of {origin}")
    adapters, left_out = parse_tensors(family, tensors, settings, origin, with_text=with_text)
    family.lora.check_file(origin, metadata)
    for reason, names in () if quiet else left_out.items():
        log.warning("%s: left out %s, such as %s: %s.", origin, count(len(names), "tensor"), names[0], reason)
    return adapters


def _peft_settings(config: Config, family: Family, path: str, key: str) -> dict[str, Any]:
    """peft keeps alpha in a file beside the weights."""
    try:
        file = _locate_file(config, path.removesuffix(_PEFT_FILE) + _PEFT_CONFIG, key)
    except UsageError as error:
        raise UsageError(
            f"{error} That file holds the LoRA's alpha. Put it beside {_PEFT_FILE}, "
            'or write one with the alpha that the LoRA was trained with, such as {"lora_alpha": 16}.'
        ) from None
    settings = _mapping(file.read(), f"{key}: {file}")
    if "lora_alpha" not in settings:
        raise UsageError(f"{key}: {file} has no lora_alpha. Add the one that the LoRA was trained with.")
    return {f"{family.denoiser}.{name}": value for name, value in settings.items()}


def _mapping(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        return dict(parse_json(text))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {origin}: {error}") from None


def _locate(config: Config, path: str, key: str) -> Location:
    """The file at `path`, or diffusers' file in that folder or hub repository."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not LocalLocation(local_path(path)).exists()
    if not is_url(path) and not is_single_file(path) and (is_hub_id or LocalLocation(local_path(path)).is_folder()):
        path = f"{path.rstrip('/')}/{DIFFUSERS_FILE}"
    return _locate_file(config, path, key)


def _locate_file(config: Config, path: str, key: str) -> Location:
    if not is_url(path) or path.startswith("https://huggingface.co/"):
        return LocalLocation(fetch_file(path, key))
    if not (file := config.locate(path)).info():
        raise UsageError(f"{key}: there is no file {file}.")
    return file
