"""Measuring a run's speed: its FLOP/s, ranks that keep the others waiting, and the profiler's traces."""

import logging
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from trainer.base import activity
from trainer.base.devices import is_accelerator, record_event, synchronize
from trainer.base.text import brief
from trainer.cache.reader import CacheReader
from trainer.checkpoint.output import Output
from trainer.cluster.control_plane import ControlPlane
from trainer.families.inputs import Sizes, total_pixels
from trainer.memory.tracing import Trace
from trainer.parallel.engines import Engine
from trainer.storage import StorageError
from trainer.storage.local import scratch_folder
from trainer.training.order import MicroBatch
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)

# A straggler is this much slower than the median rank, and costs this share of the time, in several windows in a row.
_SLOWER = 1.5
_SHARE_OF_TIME = 0.1
_WINDOW_STEPS = 10
_WINDOWS_IN_A_ROW = 3


class FlopCounter:
    """The arithmetic of a step. Only the largest bucket is traced, and the others count by their pixels."""

    def __init__(self, trace: Trace, traced_sizes: Sizes, reader: CacheReader) -> None:
        for_each_pixel = sum(segment.flops for segment in trace.segments) / total_pixels(traced_sizes)
        self._bucket_of = reader.buckets
        self._flops_by_bucket = [for_each_pixel * total_pixels(sizes) for sizes in reader.bucket_sizes]

    def flops_of(self, global_batch: Iterable[list[int]]) -> float:
        return sum(len(samples) * self._flops_by_bucket[self._bucket_of[samples[0]]] for samples in global_batch)


class StragglerDetector:
    """Names a rank that keeps the others waiting.

    A step takes all ranks equally long, so what is compared is the part that each does alone: waiting for its data, and
    the forward pass unless that has collectives.
    """

    def __init__(self, engine: Engine) -> None:
        self._control = engine.group.control
        forward_has_collectives = engine.shares.weights < 1 or engine.group.mesh.context > 1
        self._times_forward = self._control.size > 1 and not forward_has_collectives
        self._reset_timings()
        self._start_window()
        self._slow_windows = [0] * self._control.size

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Count the block's time as this rank's own."""
        began = time.perf_counter()
        yield
        self._host_seconds += time.perf_counter() - began

    @contextmanager
    def forward(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Count a forward pass. On a GPU, events time it without waiting for the device."""
        device = self._control.device
        if not micro_batch.is_filler:
            self._images += len(micro_batch.samples)
        if micro_batch.is_filler or not self._times_forward:
            yield
        elif is_accelerator(device):
            began = record_event(device, timed=True)
            yield
            self._events.append((began, record_event(device, timed=True)))
        else:
            with self.on_host():
                yield

    def take_timings(self) -> torch.Tensor:
        """(2, ranks): this rank's seconds and images since the last call, and zeros for the other ranks.

        The device must have finished the passes that are counted.
        """
        gpu_seconds = sum(began.elapsed_time(ended) for began, ended in self._events) / 1000
        timings = torch.zeros(2, self._control.size)
        timings[0, self._control.rank] = self._host_seconds + gpu_seconds
        timings[1, self._control.rank] = self._images
        self._reset_timings()
        return timings

    def compare(self, timings: torch.Tensor, steps: int) -> None:
        """Warn once of a rank that stays slow. `timings` is the sum of all ranks' `take_timings`."""
        self._window += timings
        self._window_steps += steps
        if self._window_steps < _WINDOW_STEPS:
            return
        seconds, images = self._window.tolist()
        window_seconds = time.perf_counter() - self._window_began
        paces = {rank: seconds[rank] / images[rank] for rank in range(self._control.size) if images[rank]}
        usual_pace = statistics.median_low(paces.values())
        for rank, pace in paces.items():
            if self._slow_windows[rank] == _WINDOWS_IN_A_ROW:  # it has been named already
                continue
            lost_seconds = (pace - usual_pace) * images[rank]
            is_slow = pace > _SLOWER * usual_pace and lost_seconds > _SHARE_OF_TIME * window_seconds
            self._slow_windows[rank] = self._slow_windows[rank] + 1 if is_slow else 0
            if self._slow_windows[rank] == _WINDOWS_IN_A_ROW:
                log.warning(
                    "Rank %s keeps the others waiting: %.3g s an image, against the usual %.3g s. Check its GPU's "
                    "clock and temperature, other jobs on its host, and its access to the cache.",
                    self._control.members[rank],
                    pace,
                    usual_pace,
                )
        self._start_window()

    def _reset_timings(self) -> None:
        self._host_seconds = 0.0
        self._images = 0
        self._events: list[tuple[torch.Event, torch.Event]] = []

    def _start_window(self) -> None:
        self._window = torch.zeros(2, self._control.size)
        self._window_steps = 0
        self._window_began = time.perf_counter()


class StepProfiler(ExitStack):
    """Traces the steps of `report.profile` with torch's profiler. Leaving its block stops the profiler in any case.

    Each rank that sees the output folder writes a trace of its own.
    """

    def __init__(self, plan: RunPlan, start: int, output: Output, control: ControlPlane) -> None:
        super().__init__()
        self._folder = output.root / "profile"
        self._control = control
        self._steps = range(0)
        if not plan.config.report.profile:
            return
        first, last = plan.config.report.profile
        steps = range(max(first, start + 1), min(last, plan.steps) + 1)
        if not steps and control.is_rank0:
            log.warning("report.profile does nothing: this start trains steps %d to %d.", start + 1, plan.steps)
        if control.rank in output.writers:
            self._steps = steps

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
