"""DeepSpeed's ZeRO: stage 1 shards the optimizer, 2 the gradients too, and 3 the weights too.

DeepSpeed is told that the model is fp32, and autocast happens inside it. Its own bf16 would round the trained weights
before it makes their fp32 masters. It is called directly, since Accelerate's plugin can drop it without a word.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from io import StringIO
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.devices import is_accelerator
from trainer.base.errors import RunError, UsageError
from trainer.base.extras import import_extra
from trainer.cluster.deepspeed_json import passthrough_keys, read_deepspeed_json
from trainer.config.schema import ResolvedConfig
from trainer.parallel.engines.base import Compress, Engine, WarmUpPass, kept_in_fp32, overwriting
from trainer.parallel.group import Group
from trainer.parallel.memory import WeightCounts, ZeroBuckets
from trainer.parallel.mesh import Mesh
from trainer.parallel.shards import Layout, Shard


class ZeroEngine(Engine):
    def __init__(self, config: ResolvedConfig, group: Group) -> None:
        super().__init__(config, group)
        control = group.control
        self._stage = int(config.distributed.strategy[-1])
        self._settings = _settings(config, group.mesh, control.device)
        self._undo = ExitStack()
        self._undo.enter_context(patch_environment(LOCAL_RANK=os.getenv("LOCAL_RANK", 0)))  # unset without a launcher
        self._deepspeed = self._undo.enter_context(_deepspeed_on(control.device, self._settings))
        # It runs a hook for each tensor that a module returns, which can be one a sample, and compares ranks' counts.
        self.needs_equal_batches = self.gathers_weights = self.gathers_by_layer = self._stage == 3

    def place(self, model: nn.Module, blocks: Sequence[nn.Module], compress: Compress) -> None:
        buckets = ZeroBuckets.of(self._config.distributed, WeightCounts.of(model, blocks))
        self._settings["zero_optimization"] |= buckets._asdict()
        self._load_buffers(model)
        self._control.barrier()
        in_fp32 = kept_in_fp32(model)
        for unit in (*blocks, model) if self._stage == 3 else (model,):
            self._load((parameter for parameter in unit.parameters() if not hasattr(parameter, "ds_id")), in_fp32)
            if self._stage == 3:
                self._deepspeed.zero.Init(module=unit, config_dict_or_path=self._settings, dtype=torch.float32)
        self.model = model

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(optimizer)
        model = _Autocasting(self.model, self.autocast)
        with redirect_stdout(StringIO()):
            self._engine = self._deepspeed.initialize(model=model, optimizer=optimizer, config=self._settings)[0]
        self._undo.callback(self._engine.destroy)
        self.model = self._engine
        stage, ranks, dp_size = self._engine.zero_optimization_stage(), self._engine.world_size, self._mesh.dp_size
        if (stage, ranks) != (self._stage, dp_size):
            raise RunError(f"DeepSpeed set up stage {stage} on {ranks} ranks, not {self._stage} on {dp_size}.")
        self._shard_over(torch.distributed.group.WORLD, None, list(map(self._own_length, self._parameters)))

    def warm_up(self, forward: WarmUpPass) -> None:
        """Warm up without stepping. The zero gradients stay for the first step to add to.

        Stage 3 records its first micro-batch, and in the second works out when to release each weight. That takes many
        times as long as a step, so each layer counts as progress.
        """
        self._warm_up_pass = forward
        with nn.modules.module.register_module_forward_hook(_show_progress) if self._stage == 3 else nullcontext():
            for _ in range(2 if self._stage == 3 else 1):
                self.dry_run(forward)

    def dry_run(self, forward: WarmUpPass) -> None:
        with self.micro_batch(last=False):
            self.backward(forward())

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        if self.loss_scale.enabled:
            self._engine.optimizer.override_loss_scale(self.loss_scale.value.item())
        yield

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._mesh.dp_size, scale_wrt_gas=False)

    def step(self, lr: float) -> Tensor:
        """DeepSpeed clips, and skips a gradient that is not finite. It waits for the device to find out."""
        norm = self._apply(lr)
        self.loss_scale.update(norm.isfinite())
        return norm

    def state_names(self, parameter: nn.Parameter) -> list[str]:
        return sorted(next(iter(self._optimizer.state.values()), ()))

    def shard(self, parameter: Any, state: str = "") -> Shard:
        if state == "step":
            step = next(iter(self._optimizer.state.values()))["step"]
            return Shard(Layout(step.shape, step.dtype), lambda: step)
        shape = parameter.ds_shape if self._stage == 3 else parameter.shape
        layout = Layout(shape, torch.float32, self.shard_lengths(parameter))
        return Shard(layout, lambda: self._read(parameter, state))

    def substituting(self, weights: Iterable[tuple[Any, Tensor]]) -> AbstractContextManager[None]:
        if self._stage < 3:
            return super().substituting((parameter, self._whole(parameter, shard)) for parameter, shard in weights)
        shards = ((parameter.ds_tensor.data[: len(shard)], shard) for parameter, shard in weights)
        return overwriting(shards, self._engine.empty_partition_cache, self._control.device)

    def replacing(self, weights: Iterable[tuple[Any, Tensor]]) -> AbstractContextManager[None]:
        if self._stage < 3:
            weights = ((parameter, self._whole(parameter, shard)) for parameter, shard in weights)
        return super().replacing(weights)

    def restore(
        self, weights: Iterable[tuple[nn.Parameter, Tensor]], states: Iterable[tuple[nn.Parameter, str, Tensor]]
    ) -> None:
        for parameter, weight in weights:
            self._write(parameter, "", weight)
        # A step that changes nothing copies those masters into the model, and creates the optimizer's state.
        with self.micro_batch(last=True):
            self.backward(self._warm_up_pass())
        if not self._apply(lr=0).isfinite():
            raise RunError(
                "The base model's output is not finite. Use bf16 or fp32 for train.precision, or check its files."
            )
        shards = list(self._optimizer.state.values())
        for shard in shards:  # a checkpoint has no count if all its steps were skipped
            shard["step"].zero_()
        for parameter, name, value in states:
            if name != "step":
                self._write(parameter, name, value)
            for shard in shards if name == "step" else ():
                shard["step"].copy_(value)

    def close(self) -> None:
        self._undo.close()

    def _apply(self, lr: float) -> Tensor:
        self._set_lr(lr)
        is_first = not any(self._optimizer.state.values())
        self._engine.step()
        if is_first and self._stage < 3 and any(self._optimizer.state.values()):
            _link_every_group(self._engine.optimizer)
        return torch.as_tensor(self._engine.get_global_grad_norm(), dtype=torch.float32, device=self._control.device)

    def _own_length(self, parameter: Any) -> int:
        if self._stage < 3:
            return len(_fragment(parameter, ""))
        padded = parameter.ds_tensor.numel()
        return int(min(max(parameter.ds_numel - self._mesh.dp_rank * padded, 0), padded))

    def _read(self, parameter: Any, state: str) -> Tensor:
        if self._stage < 3:
            return _fragment(parameter, state)
        tools = self._deepspeed.utils
        padded = (
            tools.safe_get_local_optimizer_state(parameter, state)
            if state
            else tools.safe_get_local_fp32_param(parameter)
        )
        return padded.detach()[: self._own_length(parameter)]

    def _write(self, parameter: Any, state: str, shard: Tensor) -> None:
        if self._stage < 3:
            _fragment(parameter, state).copy_(shard)
            return
        tools, padded = self._deepspeed.utils, nn.functional.pad(shard, (0, parameter.ds_tensor.numel() - len(shard)))
        if state:
            tools.safe_set_local_optimizer_state(parameter, padded, state)
        else:
            tools.safe_set_local_fp32_param(parameter, padded)

    def _whole(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        whole, start = parameter.new_zeros(parameter.numel()), sum(self._lengths[parameter][: self._mesh.dp_rank])
        whole[start : start + len(shard)] = shard
        return self.group.sum(whole).view_as(parameter)


def _fragment(parameter: Any, state: str) -> Tensor:
    """A view of this rank's fp32 values under stages 1 and 2, whose public accessors all take whole tensors."""
    mapping = parameter._hp_mapping
    return mapping.get_hp_fragment(state or None).detach() if mapping else torch.empty(0)


def _show_progress(layer: nn.Module, inputs: object, output: object) -> None:
    """Report progress now, and again when the backward pass reaches this layer."""
    phase = activity.current()
    phase.advance(0)
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(lambda _: phase.advance(0))


class _Autocasting(nn.Module):
    """Runs the model under autocast, since DeepSpeed turns off any autocast from outside."""

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__()
        self.model, self._autocast = model, autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            return self.model(*args, **kwargs)


def _link_every_group(zero: Any) -> None:
    """Link weights to their optimizer state again. DeepSpeed does so once, when only the first group has any."""
    zero._hp_optimizer_states_linked = False
    zero._lazy_init_hp_params_optimizer_state()


def _settings(config: ResolvedConfig, mesh: Mesh, device: torch.device) -> dict[str, Any]:
    distributed, train = config.distributed, config.train
    extra = passthrough_keys(read_deepspeed_json(distributed.deepspeed_config)) if distributed.deepspeed_config else {}
    zero = extra.get("zero_optimization", {}) | {"stage": int(distributed.strategy[-1])}
    for key, what in (("offload_optimizer", "optimizer"), ("offload_param", "weights")):
        asked = zero.pop(key, None) or {}
        if distributed.offload in (what, "all"):
            zero[key] = {"pin_memory": is_accelerator(device)} | asked | {"device": "cpu"}
    if distributed.gradient_dtype == "bf16":
        extra["communication_data_type"] = "bf16"
    extra.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the device before each forward pass
    return extra | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": train.batch_size,
        "gradient_accumulation_steps": mesh.accumulation_steps(train.global_batch_size, train.batch_size),
        "gradient_clipping": train.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU too, and needs no compiler
    }


@contextmanager
def _deepspeed_on(device: torch.device, settings: dict[str, Any]) -> Iterator[Any]:
    """DeepSpeed, joined to our process group."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    linear = nn.functional.linear
    with redirect_stdout(StringIO()):
        deepspeed = import_extra("deepspeed", "deepspeed", "ZeRO")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if not is_accelerator(device):  # reading this table probes every op with a compiler
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
    deepspeed.init_distributed()
    # Else it clones the group: a second communicator, created in mid-run, with a timeout that is not ours.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
    # torch warns of the names that DeepSpeed calls, again in every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        try:
            deepspeed.DeepSpeedConfig(settings)
        except (AssertionError, TypeError, ValueError, deepspeed.DeepSpeedConfigError) as error:
            raise UsageError(f"DeepSpeed refuses its config: {error}") from None
        yield deepspeed
    finally:
        # It has no way to forget a process group, and stage 3 replaces `linear` for good.
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
        nn.functional.linear = linear
