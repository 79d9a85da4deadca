"""A user's DeepSpeed JSON: the keys that map to our settings, those that DeepSpeed gets, and those that stop a run."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.base.errors import UsageError
from trainer.base.text import parse_json
from trainer.config import Config, flatten
from trainer.config.loading import read_config_text
from trainer.storage import local_path

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw"}  # DeepSpeed's Adam decouples its weight decay too
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SAME_MEANING = {
    "gradient_clipping": "train.max_grad_norm",
    "train_micro_batch_size_per_gpu": "train.batch_size",
    "train_batch_size": "train.global_batch_size",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.betas": "optimizer.betas",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weight_decay",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup_steps",
    "scheduler.params.total_num_steps": "train.steps",
}
_HANDLED_HERE = {name.partition(".")[0] for name in _SAME_MEANING} | {
    "gradient_accumulation_steps",
    "bf16",
    "bfloat16",
    "fp16",
    "torch_autocast",
}
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
_TRANSLATED = {
    *_SAME_MEANING,
    "optimizer.type",
    "scheduler.type",
    "torch_autocast.enabled",
    "torch_autocast.dtype",
    "zero_optimization.stage",
    "zero_optimization.offload_optimizer.device",
}
_ALWAYS_SO = {  # keys that change the arithmetic, each with the one value that a run follows
    "fp16.loss_scale": 0,  # dynamic
    "fp16.initial_scale_power": 16,
    "fp16.loss_scale_window": 2000,
    "fp16.hysteresis": 1,
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_min_ratio": 0,
    "scheduler.params.cos_min_ratio": 0,
    "gradient_allreduce_op": "mean",
    "managed_gradient_accumulation": True,
    "dataloader_drop_last": False,
}
# Sections that change the arithmetic, and that DeepSpeed itself follows under ZeRO.
_FOLLOWED_UNDER_ZERO = {"communication_data_type", "data_types", "deterministic_mode"}
# Keys and sections about speed, memory and logging, which give the same weights whether they are followed or not.
_HARMLESS = {
    *("zero_optimization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "aio"),
    *("optimizer.params.torch_adam", "activation_checkpointing", "checkpoint", "compile", "disable_python_gc"),
    *("disable_allgather", "gradient_predivide_factor", "prescale_gradients", "sparse_gradients"),
    *("log_level", "steps_per_print", "dump_state", "wall_clock_breakdown", "memory_breakdown", "timers"),
    *("flops_profiler", "comms_logger", "tensorboard", "wandb", "comet", "csv_monitor"),
}


class LauncherSetting(NamedTuple):
    key: str
    value: object
    origin: str
    """A clause for messages that names the launcher's or DeepSpeed's own key and value."""


def read_deepspeed_json(file: str) -> dict[str, Any]:
    """Read the file, leaving out the keys whose value is `auto`."""
    try:
        values = parse_json(read_config_text(local_path(file)), object_hook=_without_auto)
    except ValueError as error:
        raise UsageError(f"The DeepSpeed config {file} is not JSON: {error}.") from None
    if not isinstance(values, dict) or not isinstance(values.get("zero_optimization", {}), dict):
        raise UsageError(f"The DeepSpeed config {file} and its zero_optimization should each be a JSON object.")
    return values


def passthrough_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _HANDLED_HERE}


def deepspeed_settings(values: dict[str, Any], file: str, batch_size: int, ranks: int) -> Iterator[LauncherSetting]:
    def get(name: str) -> Any:
        value: Any = values
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return tuple(value) if isinstance(value, list) else value

    def setting(key: str, value: object, name: str) -> LauncherSetting:
        return LauncherSetting(key, value, f"{name} in {file} is {get(name)}")

    stage = get("zero_optimization.stage")
    devices = (get(f"zero_optimization.offload_{what}.device") for what in ("optimizer", "param"))
    yield from stage_setting(stage, f"zero_optimization.stage in {file}")
    yield from offload_setting(*devices, stage=stage, origin=file)
    for name, key in _SAME_MEANING.items():
        if get(name) is not None:
            yield setting(key, get(name), name)
    if isinstance(accumulation := get("gradient_accumulation_steps"), int) and accumulation > 1:
        total = accumulation * (get("train_micro_batch_size_per_gpu") or batch_size) * ranks
        origin = f"gradient_accumulation_steps in {file} is {accumulation}, which makes it {total}"
        yield LauncherSetting("train.global_batch_size", total, origin)
    for name, precision in _PRECISIONS.items():
        if get(f"{name}.enabled"):
            yield setting("train.precision", precision, f"{name}.enabled")
    if get("torch_autocast.enabled"):
        precision = "bf16" if "b" in str(get("torch_autocast.dtype")) else "fp16"
        yield setting("train.precision", precision, "torch_autocast.dtype")
    if optimizer := get("optimizer.type"):
        yield setting("optimizer.name", _OPTIMIZERS.get(str(optimizer).lower(), optimizer), "optimizer.type")
    if scheduler := get("scheduler.type"):
        yield setting("optimizer.schedule", _SCHEDULES.get(scheduler, scheduler), "scheduler.type")


def check_keys_are_followed(values: dict[str, Any], file: str, config: Config) -> None:
    """Refuse the keys that would change the arithmetic, but that a run does not follow.

    An unknown key counts as one, since it may be a misspelt `gradient_clipping`.
    `config` has its strategy and precision resolved.
    """
    flat = flatten(values)
    refused = [f"{name} ({json.dumps(flat[name])})" for name in flat if not _is_followed(name, flat, config)]
    if refused:
        raise UsageError(
            f"The run cannot follow these keys of {file}: {', '.join(refused)}. It trains in {config.train.precision} "
            f"under {config.distributed.strategy}, with the optimizer and schedule that the config sets. "
            "Remove the keys from that file."
        )


def _is_followed(name: str, flat: dict[str, Any], config: Config) -> bool:
    """Whether the run gives the weights that this dotted key of the flattened JSON asks for."""
    value = flat[name]
    section, _, rest = name.partition(".")
    if value is None or name in _TRANSLATED or name in _HARMLESS or section in _HARMLESS:
        return True
    if section in _PRECISIONS:
        if config.train.precision != _PRECISIONS[section]:  # the section is off, or else it has set the precision
            return True
        if rest == "enabled":  # DeepSpeed wants its own mode off under torch's autocast
            return bool(value or flat.get("torch_autocast.enabled"))
    if flat.get(f"{section}.enabled") is False:
        return True
    if name == "gradient_accumulation_steps":  # 1 counts as unset, and more has set the global batch size
        return isinstance(value, int)
    if name == "communication_data_type" and config.distributed.gradient_dtype == "bf16":
        return value in ("bf16", "bfp16")
    if section in _FOLLOWED_UNDER_ZERO:
        return config.distributed.strategy.startswith("zero") or value in (False, "fp32")
    return bool(_ALWAYS_SO.get(name) == value)


def stage_setting(stage: object, name: str) -> Iterator[LauncherSetting]:
    if stage is not None:
        strategy = "ddp" if str(stage) == "0" else f"zero{stage}"
        yield LauncherSetting("distributed.strategy", strategy, f"{name} is {stage}")


def offload_setting(
    optimizer: object, weights: object = None, *, stage: object, origin: str
) -> Iterator[LauncherSetting]:
    if "nvme" in (optimizer, weights):
        raise UsageError(f"{origin} offloads to NVMe, which is not supported. Use cpu.")
    # Below stage 3, DeepSpeed ignores `offload_param`.
    offloaded = (optimizer == "cpu", weights == "cpu" and str(stage) not in ("0", "1", "2"))
    if what := {(True, False): "optimizer", (False, True): "weights", (True, True): "all"}.get(offloaded):
        yield LauncherSetting("distributed.offload", what, f"{origin} offloads {what} to the CPU")


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value != "auto"}
