"""Every rank holds everything, and gradients are summed at the end of a step."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin, patch_environment
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from trainer.base.devices import is_accelerator
from trainer.base.errors import RunError
from trainer.parallel.engines.base import ReplicatedEngine


class DdpEngine(ReplicatedEngine):
    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(optimizer)
        self._accelerator = self._start_accelerate()
        self.model = self._accelerator.prepare_model(self.model, device_placement=False)
        if self._sums_in_bf16 and isinstance(self.model, DistributedDataParallel):
            self.model.register_comm_hook(dist.group.WORLD, _sum_in_bf16)

    def micro_batch(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._accelerator.no_sync(self.model)

    def clear_gradients(self) -> None:
        # DDP keeps its buckets, and gradients that were no longer views of them would take their memory again.
        self._optimizer.zero_grad(set_to_none=self._control.size == 1)

    def close(self) -> None:
        # Accelerate has no public reset, and the next run would inherit this one's device and ranks.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    def _start_accelerate(self) -> Accelerator:
        control = self._control
        with patch_environment(ACCELERATE_USE_DEEPSPEED="false"):  # its stage 0 is DDP
            accelerator = Accelerator(
                cpu=not is_accelerator(control.device),
                # These are done by us, whatever the launcher has exported. Accelerate would drop fp16 on CPU in
                # silence, compile the whole model instead of its blocks, and divide the loss by a fixed count.
                mixed_precision="no",
                dynamo_backend="no",
                gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
                kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
            )
        if accelerator.num_processes != control.size or accelerator.device.type != control.device.type:
            raise RunError(
                f"Accelerate set up {accelerator.num_processes} ranks on {accelerator.device}, "
                f"but the job has {control.size} on {control.device}."
            )
        return accelerator


def _sum_in_bf16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name, DDP would refuse the hook on any backend but NCCL."""
    return bf16_compress_hook(group, bucket)
