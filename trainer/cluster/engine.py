"""Accelerate and the process group, behind the few calls that the loop needs."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn

from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.network import choose_gloo_interface
from trainer.cluster.team import Team
from trainer.config.schema import Config, Precision
from trainer.errors import RunError, UsageError


def choose_strategy(launcher: LauncherChoices) -> str:
    if launcher.sharding:
        raise UsageError(
            f"The launcher's config asks for {launcher.sharding}, but the only strategy is DDP. "
            "Use `accelerate launch --multi_gpu`, or a config with `distributed_type: MULTI_GPU`."
        )
    return "ddp"


def choose_precision(asked: str, launcher: LauncherChoices, device: torch.device) -> Precision:
    if launcher.precision and asked not in ("auto", launcher.precision):
        raise UsageError(
            f"train.precision is {asked}, but the launcher's mixed_precision is {launcher.precision}. Change one."
        )
    match launcher.precision or asked:
        case "auto" if device.type == "cpu":
            return "fp32"
        case "auto":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        case "fp32" | "bf16" | "fp16" as precision:
            return precision
        case other:
            raise UsageError(f"The launcher's mixed_precision is {other}. Use bf16, fp16 or no.")


class Engine:
    """Sums gradients over micro-batches and ranks, and applies them unless they are not finite."""

    model: nn.Module
    """The model to call, after `prepare`."""

    def __init__(
        self,
        team: Team,
        accelerator: Accelerator,
        host_group: dist.ProcessGroup | None,
        precision: Precision,
        max_grad_norm: float,
    ) -> None:
        self._team, self._accelerator, self._host_group = team, accelerator, host_group
        self._precision, self._max_grad_norm = precision, max_grad_norm
        self._scaler = torch.GradScaler(team.device.type, enabled=precision == "fp16")

    def autocast(self) -> AbstractContextManager[object]:
        dtype = torch.float16 if self._precision == "fp16" else torch.bfloat16
        return torch.autocast(self._team.device.type, dtype, enabled=self._precision != "fp32")

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, rehearse: Callable[[nn.Module], None]
    ) -> None:
        """`rehearse` runs a forward and backward pass through the model it is given, and drops the gradients."""
        self._team.barrier()  # loading and compiling take each rank its own time, and a collective would not wait
        self.model = self._accelerator.prepare_model(model)
        if self._team.size > 2:
            # DDP lays its buckets out anew after the first pass, which changes the order of each sum of three or
            # more terms. Getting that over with makes a resume's first step equal the unbroken run's, bit for bit.
            rehearse(self.model)
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def micro_batch(self, *, last: bool) -> AbstractContextManager[None]:
        """Wraps one forward and backward pass. Only a step's last one exchanges gradients."""
        return nullcontext() if last else self._accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        # DDP averages over ranks, and we want the sum.
        self._accelerator.backward(self._scaler.scale(loss * self._team.size))

    def step(self, lr: float) -> Tensor:
        """Clip and apply the gradient, and return its norm. Nothing here waits for the device."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, norm)
        # Fused optimizers skip the update on the device when given this flag; it is how GradScaler drives them.
        self._optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self._optimizer.step()
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return self._accelerator.reduce(values, "sum")

    def largest_over_ranks(self, value: int) -> int:
        if self._team.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._host_group)
        return int(shared)

    @property
    def loss_scaler_state(self) -> dict[str, Any] | None:
        return self._scaler.state_dict() or None

    def restore_loss_scaler(self, state: dict[str, Any] | None) -> None:
        if state:
            self._scaler.load_state_dict(state)


@contextmanager
def start_engine(team: Team, config: Config, precision: Precision) -> Iterator[Engine]:
    """Create the process group. No rank may call this before the cache is complete."""
    try:
        host_group = _start_process_group(team, timedelta(seconds=config.distributed.timeout))
        accelerator = Accelerator(
            cpu=team.device.type == "cpu",
            # These are done by us, whatever the launcher has exported. Accelerate would drop fp16 on CPU in silence,
            # compile the whole model instead of its blocks, and divide the loss by a fixed count.
            mixed_precision="no",
            dynamo_backend="no",
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )
        if accelerator.num_processes != team.size or accelerator.device.type != team.device.type:
            raise RunError(
                f"Accelerate set up {accelerator.num_processes} ranks on {accelerator.device}, "
                f"but the job has {team.size} on {team.device}."
            )
        yield Engine(team, accelerator, host_group, precision, config.train.max_grad_norm)
        # Not after a failure: it would wait for ranks that may be gone.
        if dist.is_initialized():
            team.barrier()
            dist.destroy_process_group()
    finally:
        _forget_accelerator()


def _start_process_group(team: Team, timeout: timedelta) -> dist.ProcessGroup | None:
    """Returns a group for values on the host, so that agreeing on one never waits for a GPU."""
    if team.size == 1 and "LOCAL_RANK" not in os.environ:  # under torchrun, Accelerate expects a group even of one
        return None
    on_gpu = team.device.type == "cuda"
    if team.size > 1:
        choose_gloo_interface(one_host=team.ranks_on_this_host == team.size)
    team.barrier()
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=team.store_for_process_group(),
        rank=team.rank,
        world_size=team.size,
        timeout=timeout,
        device_id=team.device if on_gpu else None,  # creates NCCL's communicator now instead of in the first step
    )
    return dist.new_group(backend="gloo", timeout=timeout) if on_gpu else None


def _forget_accelerator() -> None:
    # Accelerate's state is global and has no public reset. Without this, a second run in one process
    # would inherit the first one's device and ranks.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
