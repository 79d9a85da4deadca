"""The interface of a strategy, with the defaults of one that leaves the optimizer to torch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
import torch.distributed as dist
from diffusers import ModelMixin
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.devices import synchronize
from trainer.config.schema import ResolvedConfig
from trainer.parallel.engines.loss_scale import LossScale
from trainer.parallel.group import Group
from trainer.parallel.shards import Layout, Shard, ShardExchange

EMA_STATE = "ema"
"""The name of the weights' moving average among the optimizer's states."""

Compress = Callable[[nn.Module], None]
"""Quantises or offloads a block, if the run does that. It comes just before the block is sharded."""

WarmUpPass = Callable[[], Tensor]
"""A forward pass through the engine's model, whose loss is weighted by zero."""


class Engine(ABC):
    """A strategy: it sums gradients over micro-batches and data-parallel ranks, and applies them if they are finite.

    Set-up is `place`, `prepare`, `warm_up` and perhaps `restore`. A step is then `backward` inside `micro_batch` for
    each micro-batch, and one `step`. Every rank makes every call. Tensors that go in or out are this rank's
    shards: flat if the strategy shards them, and else whole.
    """

    model: nn.Module
    """The wrapped model to call, after `place`."""
    needs_equal_batches = False
    """Whether all ranks' micro-batches must have the same size."""
    is_replicated = False
    """Whether every rank holds the whole state, so that a save needs no other rank."""
    gathers_weights = False
    """Whether a forward pass works on copies of the weights, which come and go."""
    gathers_by_layer = False
    """Whether a weight is unsharded only while its own module is being called."""

    def __init__(self, config: ResolvedConfig, group: Group) -> None:
        self._control, self._mesh, self._config, self.group = group.control, group.mesh, config, group
        self.shares = group.mesh.shares(config.distributed)
        precision = config.train.precision
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
        self._sums_in_bf16 = config.distributed.gradient_dtype == "bf16"
        self._live: dict[nn.Parameter, Tensor] = {}
        """The trained weights that `substituting` has set aside. A rescue may read them from another thread."""
        self._substitution = threading.Lock()
        self._lengths: dict[nn.Parameter, list[int]] = {}
        self.exchange = ShardExchange(group.control.rank, group.control.device, replicas=group.world)
        self.loss_scale = LossScale(group.control.device, enabled=precision == "fp16")

    def autocast(self) -> AbstractContextManager[object]:
        # Each weight is used once in a forward pass, so a cache of their casts would only keep them all alive.
        enabled = self.dtype != torch.float32
        return torch.autocast(self._control.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    @abstractmethod
    def place(self, model: nn.Module, blocks: Sequence[nn.Module], compress: Compress) -> None:
        """Put a memory-mapped model on the device. `blocks` are the units of sharding, inner ones first."""

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._control.barrier()  # loading and compiling take each rank its own time

    def warm_up(self, forward: WarmUpPass) -> None:
        """Run a forward and backward pass that changes nothing, so that the libraries' one-time set-up happens now.

        DDP, for one, then lays its buckets out anew, which changes the order of each sum of three or more terms.
        """
        self.dry_run(forward)

    def dry_run(self, forward: WarmUpPass) -> None:
        """Run a forward and backward pass whose gradient is zero."""
        with self.micro_batch(last=True):
            self.backward(forward())
        self.clear_gradients()

    @abstractmethod
    def micro_batch(self, *, last: bool) -> AbstractContextManager[object]:
        """Wraps one forward and backward pass."""

    def backward(self, loss: Tensor) -> None:
        """`loss` is a scalar: this micro-batch's share of the global batch's mean loss."""
        (loss * (self.loss_scale.value * self._mesh.dp_size)).backward()  # ranks are averaged, and we want their sum

    def step(self, lr: float) -> Tensor:
        """Clip and apply the gradient. Returns its unclipped L2 norm as an fp32 scalar, without a sync if fused."""
        self._set_lr(lr)
        scale, max_norm = self.loss_scale.value, self._config.train.max_grad_norm
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = self._norm(gradients) / scale
        divisor = scale * ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else scale
        if self._optimizer.defaults.get("fused"):
            # As under GradScaler, it divides the gradient by `grad_scale`, and skips the update on `found_inf`.
            home = self._parameters[0].device  # torch would copy them to offloaded weights without waiting
            vars(self._optimizer).update(grad_scale=divisor.to(home), found_inf=(~norm.isfinite()).float().to(home))
            self._optimizer.step()
        elif norm.isfinite():
            for gradient in gradients:
                gradient /= divisor
            self._optimizer.step()
        self.clear_gradients()
        self.loss_scale.update(norm.isfinite())
        return norm

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def state_names(self, parameter: nn.Parameter) -> list[str]:
        return sorted(self._optimizer.state.get(parameter, ()))

    def shard(self, parameter: nn.Parameter, state: str = "") -> Shard:
        """This rank's part of a trained weight, or of one of its optimizer states. bf16 is widened to fp32."""
        with self._substitution:
            weight = self._live.get(parameter, parameter).detach()
        tensor = torch.as_tensor(self._optimizer.state[parameter][state]) if state else weight
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        layout = Layout(tensor.shape, dtype, self.shard_lengths(parameter, state))
        return Shard(layout, lambda: self._local(tensor).to(dtype))

    def shard_lengths(self, parameter: nn.Parameter, state: str = "") -> Sequence[int] | None:
        """`Layout.lengths` of a weight or of a state, which need not exist yet."""
        return None if state == "step" else self._lengths.get(parameter)

    def substituting(self, weights: Iterable[tuple[nn.Parameter, Tensor]]) -> AbstractContextManager[None]:
        """Inside the block, forward passes use these weights. The live ones stay as they are."""
        return self._pointing_at(weights)

    def replacing(self, weights: Iterable[tuple[nn.Parameter, Tensor]]) -> AbstractContextManager[None]:
        """`substituting` that takes no memory on the device. The live weights wait on the host, unseen by a rescue."""
        if self.gathers_weights:  # it overwrites the shards anyway
            return self.substituting(weights)
        return overwriting(((p.data, weight) for p, weight in weights), lambda: None, self._control.device)

    @contextmanager
    def _pointing_at(self, weights: Iterable[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
        try:
            for parameter, weight in weights:
                substitute = torch.empty_like(parameter.data).copy_(weight)
                with self._substitution:
                    self._live[parameter], parameter.data = parameter.data, substitute
            yield
        finally:
            with self._substitution:
                for parameter, live in self._live.items():
                    parameter.data = live
                self._live.clear()

    @torch.no_grad()
    def restore(
        self, weights: Iterable[tuple[nn.Parameter, Tensor]], states: Iterable[tuple[nn.Parameter, str, Tensor]]
    ) -> None:
        """Load weights and optimizer states, as they arrive. It replaces what an unfinished restore has left."""
        self._optimizer.state.clear()
        for parameter, weight in weights:
            self._fill(parameter, weight)
        for parameter, name, value in states:
            own: Tensor | int
            if name == "step" and not value.is_floating_point():  # the optimizers that count in Python
                own = int(value)
            elif name == EMA_STATE and self._config.ema.on_cpu:
                own = value.clone()
            elif not (self.shard_lengths(parameter, name) or _is_like(value, parameter)):
                own = value.to(parameter.device, copy=True)
            else:  # the fused kernel walks raw memory, so a moment must have its parameter's strides
                dtype = value.dtype if name == EMA_STATE else parameter.dtype
                own = self._fill(torch.empty_like(parameter, dtype=dtype), value)
            self._optimizer.state[parameter][name] = own

    def close(self) -> None:  # noqa: B027
        """Undo what the libraries keep in globals, so that another run can follow in this process."""

    def _set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        # The public `get_total_norm` adds a call for each tensor, of which a LoRA has a thousand.
        norms = torch._foreach_norm(gradients) if gradients else [torch.zeros(())]
        return torch.stack(list(norms)).norm().float()

    def _local(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that are in this rank's memory."""
        return tensor

    def _fill(self, tensor: Tensor, values: Tensor) -> Tensor:
        (local := self._local(tensor)).copy_(values.view_as(local))
        return tensor

    def _shard_over(
        self, peers: dist.ProcessGroup | None, replicas: dist.ProcessGroup | None, own_lengths: Sequence[int]
    ) -> None:
        """Tell the `peers` how many values of each trained weight this rank holds, and learn how many they do."""
        self.exchange = ShardExchange(self._control.rank, self._control.device, peers, replicas)
        own = torch.tensor(own_lengths, device=self._control.device)
        dist.all_gather(by_rank := [torch.empty_like(own) for _ in range(dist.get_world_size(peers))], own, peers)
        self._lengths = dict(zip(self._parameters, torch.stack(by_rank, dim=1).tolist(), strict=True))

    def _load(self, parameters: Iterable[nn.Parameter], in_fp32: Container[nn.Parameter]) -> None:
        """Copy parameters from the mapped file to the device: in the run's precision, or in fp32 if trained."""
        for parameter in parameters:
            is_fp32 = not self._config.train.stochastic_rounding if parameter.requires_grad else parameter in in_fp32
            dtype = torch.float32 if is_fp32 else self.dtype
            # A collective that wrote into the mapped file's pages would make them this process's own, for good.
            parameter.data = parameter.data.to(self._control.device, dtype, copy=True)
            activity.current().advance(0)

    def _load_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self._control.device, copy=True)


class ReplicatedEngine(Engine):
    """Every rank holds all the weights."""

    is_replicated = True

    def place(self, model: nn.Module, blocks: Sequence[nn.Module], compress: Compress) -> None:
        for block in blocks:
            compress(block)
        self._load(model.parameters(), kept_in_fp32(model))
        self.model = model.to(self._control.device)
        is_dora = self._config.lora.kind == "dora"  # peft flattens its convolutions with `view`
        for parameter in model.parameters():
            if parameter.ndim == 4 and not (is_dora and parameter.requires_grad):
                parameter.data = parameter.data.to(memory_format=torch.channels_last)


@contextmanager
def overwriting(
    shards: Iterable[tuple[Tensor, Tensor]], drop_gathered: Callable[[], None], device: torch.device
) -> Iterator[None]:
    """`substituting` for sharded weights, given as each shard and its substitute. The live ones wait on the host."""
    drop_gathered()
    live = []
    try:
        for shard, substitute in shards:
            live.append((shard, shard.to("cpu", copy=True)))
            shard.copy_(substitute.view_as(shard))
        synchronize(device)  # ZeRO-3 gathers on a stream of its own, which would not wait for the copies
        yield
    finally:
        for shard, values in live:
            shard.copy_(values)
    synchronize(device)
    drop_gathered()


def _is_like(state: Tensor, parameter: Tensor) -> bool:
    return state.shape == parameter.shape and state.is_floating_point()


def kept_in_fp32(model: nn.Module) -> set[nn.Parameter]:
    """The frozen parameters that diffusers would leave in fp32 when it loads their model in 16 bits."""
    return {
        parameter
        for part in model.modules()
        if isinstance(part, ModelMixin) and (names := part._keep_in_fp32_modules)  # diffusers has no public way to ask
        for name, parameter in part.named_parameters()
        if not parameter.requires_grad and set(names) & set(name.split("."))
    }
