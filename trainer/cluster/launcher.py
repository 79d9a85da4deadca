"""The settings from the launcher's flags or config file, and merging them into our config."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch

from trainer.base.errors import UsageError
from trainer.cluster.ancestry import accelerate_wanted_several
from trainer.cluster.deepspeed_json import (
    LauncherSetting,
    check_keys_are_followed,
    deepspeed_settings,
    offload_setting,
    read_deepspeed_json,
    stage_setting,
)
from trainer.cluster.device import precision_on
from trainer.config import Config, with_values

log = logging.getLogger(__name__)

_NOT_A_CHOICE = ("", "no", "false", "none", "auto")


@dataclass(frozen=True)
class LauncherChoices:
    """What the user set for the launcher. The defaults that `accelerate launch` also exports are left out."""

    settings: tuple[LauncherSetting, ...]
    dynamo_backend: str | None
    accumulation_steps: int | None
    uses_deepspeed: bool
    use_cpu: bool
    dropped_ranks: bool
    """Whether `accelerate launch` may have been asked for several ranks, and has silently started one."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        chosen = {name: value for name, value in environment.items() if value.lower() not in _NOT_A_CHOICE}
        accumulation = int(chosen.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1))
        return cls(
            settings=tuple(_settings_in(chosen)),
            dynamo_backend=chosen.get("ACCELERATE_DYNAMO_BACKEND"),
            accumulation_steps=accumulation if accumulation > 1 else None,
            uses_deepspeed="ACCELERATE_USE_DEEPSPEED" in chosen,
            use_cpu=chosen.get("ACCELERATE_USE_CPU", "0") != "0",
            dropped_ranks={"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= set(environment) and "LOCAL_RANK" not in environment,
        )

    def check_one_process_was_wanted(self) -> None:
        if not self.dropped_ranks:
            return
        remedy = "Add --multi_gpu and leave out --cpu, also for CPU ranks."
        if accelerate_wanted_several():
            raise UsageError(
                f"`accelerate launch` was asked for several processes, but started only one. {remedy} "
                "To train in one process, pass --num_processes 1 --num_machines 1."
            )
        log.warning("MASTER_ADDR is set, but this process trains alone. Did you ask accelerate for several? %s", remedy)


def reconcile(config: Config, device: torch.device, ranks: int) -> Config:
    """The config with the launcher's and DeepSpeed's settings merged in, and its strategy and precision resolved."""
    launcher = LauncherChoices.from_environment()
    config = _adopt(config, launcher.settings)
    if file := config.distributed.deepspeed_config:
        config = _adopt(config, deepspeed_settings(read_deepspeed_json(file), file, config.train.batch_size, ranks))
    strategy, offload = config.distributed.strategy, config.distributed.offload
    if strategy == "auto":
        strategy = "zero2" if launcher.uses_deepspeed else "ddp"
    elif launcher.uses_deepspeed and strategy == "fsdp2":
        raise UsageError("distributed.strategy is fsdp2, but the launcher's distributed_type is DEEPSPEED. Change one.")
    offload = "none" if offload == "auto" else offload
    precision = precision_on(config.train, device)
    settled = {"distributed.strategy": strategy, "distributed.offload": offload, "train.precision": precision}
    config = with_values(config, settled, "the config")
    if file:
        check_keys_are_followed(read_deepspeed_json(file), file, config)
    return config


def _settings_in(chosen: Mapping[str, str]) -> Iterator[LauncherSetting]:
    def setting(key: str, name: str, value: object) -> LauncherSetting:
        return LauncherSetting(key, value, f"the launcher's {name} is {value}")

    if precision := chosen.get("ACCELERATE_MIXED_PRECISION"):
        yield setting("train.precision", "mixed_precision", precision)
    if "ACCELERATE_USE_DEEPSPEED" in chosen:
        if file := chosen.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
            yield setting("distributed.deepspeed_config", "deepspeed_config_file", file)
        if clipping := chosen.get("ACCELERATE_GRADIENT_CLIPPING"):
            yield setting("train.max_grad_norm", "gradient_clipping", float(clipping))
        stage = chosen.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
        devices = (chosen.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE") for what in ("OPTIMIZER", "PARAM"))
        yield from stage_setting(stage, "the launcher's zero_stage")
        yield from offload_setting(*devices, stage=stage, origin="the launcher's config")
    if "ACCELERATE_USE_FSDP" in chosen:
        yield LauncherSetting("distributed.strategy", "fsdp2", "the launcher's distributed_type is FSDP")
        if "FSDP_OFFLOAD_PARAMS" in chosen:
            yield LauncherSetting("distributed.offload", "all", "the launcher's fsdp_offload_params is true")
        if "FSDP_ACTIVATION_CHECKPOINTING" in chosen:
            yield setting("train.gradient_checkpointing", "fsdp_activation_checkpointing", True)
        if (context := int(chosen.get("PARALLELISM_CONFIG_CP_SIZE", 1))) > 1:
            yield setting("distributed.context_parallel", "parallelism_config_cp_size", context)
        if shard_size := chosen.get("PARALLELISM_CONFIG_DP_SHARD_SIZE"):
            origin = f"the launcher's parallelism_config_dp_shard_size is {shard_size}"
            yield LauncherSetting("distributed.shard_size", int(shard_size) * context, origin)


def _adopt(config: Config, settings: Iterable[LauncherSetting]) -> Config:
    for key, value, origin in settings:
        *sections, name = key.split(".")
        section = reduce(getattr, sections, config)
        own = getattr(section, name)
        if name in section.model_fields_set and own not in (None, "auto", value):
            raise UsageError(f"{key} is {own}, but {origin}. Change one.")
        config = with_values(config, {key: value}, f"Since {origin}, this")
    return config
