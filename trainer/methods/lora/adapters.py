"""Choosing the layers to adapt, and injecting peft's adapters into them."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import peft
import torch
from peft.tuners.loha import LoHaLayer
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer
from torch import nn

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.config.schema import LoraConfig
from trainer.families import Family
from trainer.families.inputs import DTYPES
from trainer.families.lora import Adapter, row_lengths

AdapterRanks = Mapping[str, int]
"""The adapted layers, each with its LoRA rank. Empty for full fine-tuning."""

ADAPTER = "default"


def choose_adapters(config: Config, family: Family, initial: Mapping[str, Adapter]) -> dict[str, int]:
    if config.method != "lora":
        return {}
    lora, skipped = config.lora, set(family.lora.never_targeted) - set(initial)
    layers = [name for name in family.lora.layers if not family.is_unused(name) and name not in skipped]
    targets = lora.targets or (() if initial else family.lora.targets)
    chosen = [name for name in layers if name in initial or any(_ends_like(name, target) for target in targets)]
    if lora.text_encoder and not family.lora.text_layers:
        raise UsageError(f"lora.text_encoder is for SD and SDXL, and this model is {family.name}.")
    for_text = [name for name in family.lora.text_layers if not family.is_unused(name)] if lora.text_encoder else []
    # The family's own list, which checkpoints and config.yaml record, may name layers that only some models have.
    named = () if set(targets) == set(family.lora.targets) else targets
    for key, endings, among in (("targets", named, layers), ("ranks", lora.ranks, layers + for_text)):
        for ending in endings:
            if not any(_ends_like(name, ending) for name in among):
                raise UsageError(f"lora.{key}: `{ending}` does not name linear or convolutional layers of this model.")

    def rank_of(name: str) -> int:
        return next((rank for ending, rank in lora.ranks.items() if _ends_like(name, ending)), lora.rank)

    return {name: initial[name].rank if name in initial else rank_of(name) for name in chosen + for_text}


def add_adapters(model: nn.Module, config: Config, adapter_ranks: AdapterRanks) -> None:
    """Inject adapters, initialised on the CPU from the seed alone, so that all ranks and devices start alike."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        peft.inject_adapter_in_model(_peft_config(config.lora, adapter_ranks), model, ADAPTER)
        torch.default_generator.manual_seed(config.seed % 2**63)
        for layer in (layer for layer in model.modules() if isinstance(layer, LoraLayer | LoKrLayer | LoHaLayer)):
            _reset(layer, DTYPES.get(config.train.precision, torch.float32))
            layer.cast_input_dtype_enabled = False  # peft would cast inputs up to fp32, for autocast to cast them back


@torch.no_grad()
def start_from(layer: Any, initial: Adapter, scale: float) -> None:
    layer.lora_A[ADAPTER].weight.copy_(initial.down)
    layer.lora_B[ADAPTER].weight.copy_(initial.up / scale)


def _ends_like(name: str, ending: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{ending}")


def _peft_config(lora: LoraConfig, adapter_ranks: AdapterRanks) -> Any:
    unusual = {f"^{re.escape(name)}": rank for name, rank in adapter_ranks.items() if rank != lora.rank}
    shared = {
        "target_modules": "|".join(map(re.escape, adapter_ranks)),  # in a list, `proj_out` would match every block's
        "r": lora.rank,
        "rank_pattern": unusual,
        "alpha_pattern": {name: rank * lora.scale for name, rank in unusual.items()},
    }
    if lora.kind == "lokr":
        return peft.LoKrConfig(**shared, alpha=lora.rank * lora.scale, decompose_factor=lora.factor or -1)
    if lora.kind == "loha":
        return peft.LoHaConfig(**shared, alpha=lora.rank * lora.scale)
    options = {"lora_dropout": lora.dropout, "use_dora": lora.kind == "dora"}
    return peft.LoraConfig(**shared, **options, lora_alpha=lora.rank * lora.scale)


def _reset(layer: Any, run_dtype: torch.dtype) -> None:
    """Initialise the adapter again in fp32, since peft has cast it to the base's precision."""
    for parameter in (parameter for name, parameter in layer.named_parameters() if not name.startswith("base_layer")):
        parameter.data = parameter.data.float()
    if not isinstance(layer, LoraLayer):
        is_lokr = isinstance(layer, LoKrLayer)
        (layer.reset_adapter_parameters_lycoris_way if is_lokr else layer.reset_adapter_parameters)(ADAPTER)
        layer.training = False  # else even a dropout of 0 uses the RNG, fires now and then, and cannot be compiled
        return
    layer.reset_lora_parameters(ADAPTER, True)
    layer.lora_dropout.train()  # also in a text encoder, whose own dropout is off
    for dora in layer.lora_magnitude_vector.values():
        dora.weight.copy_(row_lengths(layer.base_layer.weight.to(run_dtype)).view_as(dora.weight))
