"""`report.profile`: a trace of some steps by torch's profiler."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from trainer.base import activity
from trainer.base.devices import synchronize
from trainer.base.text import brief
from trainer.checkpoint.output import Output
from trainer.cluster.control_plane import ControlPlane
from trainer.storage import StorageError
from trainer.storage.local import scratch_folder
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)


class StepProfiler(ExitStack):
    """Each rank that sees the output writes a trace of its own. Leaving the block stops the profiler in any case."""

    def __init__(self, plan: RunPlan, output: Output, control: ControlPlane) -> None:
        super().__init__()
        first, last = plan.config.report.profile or (1, 0)
        self._steps = range(max(first, plan.start + 1), min(last, plan.steps) + 1)
        self._folder, self._control = output.root / "profile", control
        if last and not self._steps and control.is_rank0:
            log.warning("report.profile does nothing: this start trains steps %d to %d.", plan.start + 1, plan.steps)
        if control.rank not in output.writers:
            self._steps = range(0)

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            self._profile = self.enter_context(torch.profiler.profile(record_shapes=True))
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._steps[-1]:
            with activity.phase("writing the profile"):
                synchronize(self._control.device)
                self.close()
                self._write(f"steps-{self._steps[0]}-{step}-rank-{self._control.rank}.json.gz")

    def _write(self, name: str) -> None:
        try:
            with scratch_folder() as scratch:
                self._profile.export_chrome_trace(str(scratch.path / name))
                (self._folder / name).upload(scratch.path / name)
            log.info("Wrote %s, which Perfetto opens", self._folder / name)
        except (OSError, StorageError) as error:
            log.warning("The run goes on without its profile. %s", brief(error))
