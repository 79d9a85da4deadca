"""A micro-batch's forward and backward pass, and the compiling and warm-up before the first."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainer.base import activity
from trainer.families.base import Family
from trainer.memory.estimate import state_bytes_on_device
from trainer.model.compile import MAX_STATIC_SHAPES, compile_lazily, warm_up_inputs, warmed_up, with_text_lengths
from trainer.model.networks import Networks
from trainer.model.token_routing import TokenRouter
from trainer.parallel.engines import Engine
from trainer.training.cuda_graphs import CudaGraphs, Losses
from trainer.training.data.batches import Batch, BatchLoader, compute_loss
from trainer.training.data.order import MicroBatch
from trainer.training.losses import make_loss_fn
from trainer.training.plan import RunPlan
from trainer.training.stragglers import StragglerDetector


@dataclass
class ForwardBackward:
    _plan: RunPlan
    _family: Family
    _engine: Engine
    _networks: Networks
    _loader: BatchLoader
    _stragglers: StragglerDetector
    _warm_up_batches: Sequence[MicroBatch]
    """A zero-weight micro-batch of each bucket, the largest first."""

    def __post_init__(self) -> None:
        self._config, text = self._plan.config, self._family.text
        self._loss_fn = make_loss_fn(self._config.loss)
        self._trimmed_text = text if text and text.is_trimmed else None
        self._graphs: CudaGraphs | None = None
        train, denoiser = self._config.train, self._networks.denoiser
        self._router = TokenRouter(train, self._family, denoiser) if train.token_routing else None

    @contextmanager
    def prepared(self, optimizer: torch.optim.Optimizer, trained_weights: int) -> Iterator[None]:
        if self._config.train.compile:
            self._compile_lazily()
        if self._router:
            self._router.attach()
        with self._compiled() if self._config.train.compile else nullcontext():
            with activity.phase("preparing the optimizer"):
                self._engine.prepare(optimizer)
            self._try_largest(trained_weights)
            if self._config.train.cuda_graphs:
                batches = map(self._loader.load, self._warm_up_batches)
                self._graphs = CudaGraphs(self._loader.device, self._run_eagerly, batches)
                self._engine.clear_gradients()
            yield

    def run(self, batch: Batch) -> Losses:
        """Accumulate gradients. Returns this micro-batch's share of the step's loss, and each sample's own loss."""
        with self._engine.micro_batch(last=batch.plan.is_last):
            with self._stragglers.forward(0 if batch.plan.is_filler else len(batch.plan.samples)):
                if self._graphs:
                    return self._graphs.replay(batch)
                loss, sample_losses = self._loss(batch)
            self._engine.backward(loss)
        return loss.detach(), sample_losses

    def loss_of(self, batch: Batch) -> Tensor:
        return self._loss(batch)[0]

    def _run_eagerly(self, batch: Batch) -> Losses:
        loss, sample_losses = self._loss(batch)
        self._engine.backward(loss)
        return loss.detach(), sample_losses

    def _loss(self, batch: Batch) -> Losses:
        models = self._networks.models
        if self._router:
            self._router.follow(batch.noisy, batch.inputs)
        with self._engine.autocast():
            losses = self._engine.model(
                lambda: compute_loss(self._family, models, self._loader.with_trained_text(batch), self._loss_fn)
            )
        return (losses * batch.weights).sum(), losses.detach()

    def _compile_lazily(self) -> None:
        is_dynamic = bool(self._trimmed_text) or len(self._warm_up_batches) > MAX_STATIC_SHAPES
        compile_it = partial(compile_lazily, is_dynamic=is_dynamic, has_peers=self._plan.mesh.size > 1)
        for network in self._networks.backbones:
            for block in self._family.compiled_blocks(network, is_dynamic=is_dynamic):
                block.forward = compile_it(block.forward)  # only that, so that a sharded block's hooks stay outside
        self._loss_fn = compile_it(self._loss_fn)

    def _compiled(self) -> AbstractContextManager[None]:
        # A sharded or split forward or backward pass that has failed halfway leaves the ranks at different collectives.
        required = self._plan.must_compile or self._engine.shares.weights < 1 or self._plan.mesh.context > 1
        return warmed_up([partial(self._warm_up, plan) for plan in self._warm_up_batches], required=required)

    def _warm_up(self, plan: MicroBatch) -> None:
        """Run forward and backward passes on one bucket to compile it, and discard their gradients."""
        batch = self._loader.load(plan)
        for inputs in warm_up_inputs(batch.inputs) if self._trimmed_text else [batch.inputs]:
            self._loss(batch._replace(inputs=inputs))[0].backward()
        self._networks.zero_grad()

    def _try_largest(self, trained_weights: int) -> None:
        """Run the largest bucket, so that any OOM comes now. A buffer stands in for state that is allocated later."""
        train, control, shares = self._config.train, self._engine.group.control, self._engine.shares
        later = state_bytes_on_device(self._config) * shares.optimizer
        if control.size == 1 and train.global_batch_size != train.batch_size and not train.cuda_graphs:
            later += (2 if train.stochastic_rounding else 4) * shares.gradients

        def forward() -> Tensor:
            batch = self._loader.load(self._warm_up_batches[0])
            if text := self._trimmed_text:
                reader = self._loader.reader
                longest, *_ = text.shapes(reader.bucket_sizes[reader.buckets[batch.plan.samples[0]]])["sequence"]
                batch = batch._replace(inputs=with_text_lengths(batch.inputs, longest, longest // 2))
            activity.current().advance(0)
            return self._loss(batch)[0]

        with activity.phase("trying the largest bucket"):
            stand_in = torch.empty(int(trained_weights * later), dtype=torch.uint8, device=control.device)
            self._engine.warm_up(forward)
            del stand_in
