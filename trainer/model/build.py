"""Loading the networks and placing them on the device, ready for a strategy to train."""

import logging

from torch import nn

from trainer.base import activity
from trainer.base.devices import USABLE_SHARE
from trainer.base.text import size
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import DTYPES
from trainer.memory.estimate import estimate_footprint
from trainer.memory.fitting import least_free_bytes
from trainer.memory.tracing import Trace
from trainer.methods.lora.adapters import AdapterRanks
from trainer.methods.lora.files import initial_lora, relay_lora, training_lora
from trainer.methods.lora.projections import fuse_projections
from trainer.methods.lora.training_adapter import TrainingAdapter
from trainer.model.kernels import multiply_in_fp8
from trainer.model.networks import Networks
from trainer.model.quantisation import compress_block
from trainer.parallel.context import split_tokens
from trainer.parallel.engines import Engine
from trainer.parallel.group import Group

log = logging.getLogger(__name__)


def load_networks(
    config: Config, family: Family, adapter_ranks: AdapterRanks, group: Group, *, is_resuming: bool
) -> Networks:
    """The networks with their adapters, still memory-mapped on the host. Only rank 0 reads LoRA files."""
    networks = Networks(family, config, adapter_ranks, family.components.load)
    if config.method == "lora" and config.lora.init_from and not is_resuming:
        networks.start_from(relay_lora(lambda: initial_lora(config, family), group.broadcast_bytes), config.lora.scale)
    if config.model.training_adapter:  # on the device already, so that automatic checkpointing counts its memory
        lora = relay_lora(lambda: training_lora(config, family), group.broadcast_bytes)
        networks.training_adapter = TrainingAdapter(lora, group.control.device, DTYPES[config.train.precision])
    return networks


def place_model(config: Config, family: Family, networks: Networks, engine: Engine) -> None:
    """Quantise or offload the frozen layers, and hand the networks to the strategy."""
    blocks = family.repeated_blocks(networks.denoiser)

    def compress(unit: nn.Module) -> None:
        if unit in blocks:
            device, shards = engine.group.control.device, engine.shares.weights < 1
            compress_block(unit, blocks.index(unit), config.train, device, engine.dtype, shards=shards)

    with activity.phase(f"loading {family.denoiser}"):
        engine.place(networks, networks.blocks, compress)
    if config.train.fp8_products:
        multiply_in_fp8(blocks)
    if not engine.gathers_by_layer:
        # Stacking needs a copy that only compiled code merges with its neighbours.
        fuse_projections(networks, engine.dtype, stacks=config.train.compile is True and not engine.gathers_weights)
    networks.training_adapter.attach(networks.denoiser)
    if ranks := engine.group.context:
        split_tokens(networks.denoiser, ranks)


def choose_checkpointing(config: Config, trace: Trace, engine: Engine) -> float:
    """The least share of the blocks to checkpoint, so that the traced bucket fits."""
    control = engine.group.control
    free = least_free_bytes(control)  # since sharded ranks must run the same forward and backward passes
    budget = USABLE_SHARE * free + trace.text_encoder_bytes  # which are loaded already
    footprint = estimate_footprint(trace, config, engine.group.mesh, budget)
    if footprint.checkpointing:
        log.info(
            "Gradient checkpointing is on in %.0f%% of the blocks. A step then needs about %s, and %s are free.",
            *(100 * footprint.checkpointing, size(footprint.peak_bytes), size(free)),
        )
    return footprint.checkpointing
