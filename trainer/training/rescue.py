"""Saving the last finished step after a failure, on one rank and without a collective. It needs unsharded state."""

import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.devices import is_accelerator, record_event, side_stream
from trainer.base.text import brief
from trainer.checkpoint.files import split_into_files, write_tensors
from trainer.checkpoint.folder import FINISHED, SOUND
from trainer.checkpoint.format import DIVERGED, Marker
from trainer.checkpoint.output import Output
from trainer.checkpoint.ownership import TakenOver
from trainer.checkpoint.retention import Retention
from trainer.checkpoint.saving import SAVING, Saver
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.health.incident import Verdict
from trainer.parallel.group import aborts_collectives
from trainer.status import WAITING_FOR_SPACE
from trainer.storage import LocalLocation
from trainer.training.health import HealthCheck
from trainer.training.metrics import MetricsBuffer
from trainer.training.optimizer import running_values
from trainer.training.plan import RunPlan
from trainer.training.state import TrainingState

log = logging.getLogger(__name__)

_UPDATE_SECONDS = 10  # for an update that is under way to end


@dataclass(eq=False)
class Update:
    """One step's change of the weights. The device may run behind the host, so events tell how far it has come."""

    step: int
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool] = lambda: False
    has_failed: bool = False
    optimizer_groups: list[dict[str, int | float]] = field(default_factory=list)
    """The optimizer's values on the host as this update left them. The host may be ahead by now."""


class UpdateTracker:
    """Tells another thread which step the weights hold.

    It works as a sequence lock. The reader waits for the latest update to end, copies the weights, and asks again for
    the latest update. If that is still the same one, the copy holds exactly that step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._updates: deque[Update] = deque()

    @contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Wraps all that changes the weights or the optimizer's state."""
        while len(self._updates) > 1 and self._updates[1].has_begun():
            self._updates.popleft()
        update = Update(step, has_begun=self._record_event())
        self._updates.append(update)
        try:
            yield
        except BaseException:
            update.has_failed = True
            raise
        update.optimizer_groups = running_values(self._optimizer)
        update.has_ended = self._record_event()

    def latest(self) -> Update | None:
        """The last update that the device has begun."""
        return next((update for update in reversed(self._updates.copy()) if update.has_begun()), None)

    def reading(self) -> AbstractContextManager[object]:
        """A stream for copies, since the main one may be stuck behind a collective."""
        return side_stream(self._device)

    def _record_event(self) -> Callable[[], bool]:
        """A function that tells, without waiting, whether the device has done all that is queued now."""
        return record_event(self._device).query if is_accelerator(self._device) else lambda: True


class _NotSaved(Exception):
    pass


@dataclass(frozen=True)
class Rescue:
    plan: RunPlan
    control: ControlPlane
    output: Output
    state: TrainingState
    updates: UpdateTracker
    saver: Saver
    metrics: MetricsBuffer
    health: HealthCheck

    def __call__(self, verdict: Verdict) -> None:
        """Runs on any thread, while the main one may be stuck, failed or still working."""
        seconds = self.plan.config.distributed.rescue_timeout
        if not (seconds and self.state.engine.is_replicated and self._is_chosen(verdict)) or self.health.has_diverged:
            return
        try:
            Background().submit(self._save, verdict).result(seconds)
        except TakenOver:
            return
        except Exception as error:
            is_late = isinstance(error, TimeoutError)
            reason = f"It took over {seconds:g} s (distributed.rescue_timeout)." if is_late else brief(error)
            log.warning("The steps since the last checkpoint are not saved. %s", reason)

    def _is_chosen(self, verdict: Verdict) -> bool:
        """Whether this rank saves: the first healthy one that sees the output. Each side of a partition has one."""
        members, blamed = self.control.members, {culprit.rank for culprit in verdict.culprits}
        if verdict.is_guess:  # rank 0's whole host is out of reach
            blamed |= {member.rank for member in members if member.shares_host(members[0])} - {self.control.rank}
        healthy = [rank for rank in self.output.writers if rank not in blamed]
        if healthy or self.control.rank in blamed:
            return self.control.rank == (healthy or self.output.writers)[0]
        return self.control.rank == min(set(range(self.control.size)) - blamed)  # only to say why not

    def _save(self, verdict: Verdict) -> None:
        with activity.in_background(), self.updates.reading():
            while (update := self.updates.latest()) and update.step > self.saver.committed:
                self._check_possible(verdict)
                self._await_end(update)
                if self._write(update):
                    return

    def _check_possible(self, verdict: Verdict) -> None:
        control = self.control
        if control.rank not in self.output.writers:
            raise _NotSaved(f"No surviving rank sees rank 0's {self.output.root}.")
        if verdict.culprits and verdict.culprits[0].phase == WAITING_FOR_SPACE:
            raise _NotSaved("The disk is full.")
        if verdict.raised_by == control.rank and verdict.culprits[0].phase == SAVING:
            raise _NotSaved("Saving is what has failed.")
        if is_accelerator(control.device) and control.size > 1 and aborts_collectives():
            raise _NotSaved("With TORCH_NCCL_ASYNC_ERROR_HANDLING=2, an aborted all-reduce may have been applied.")

    def _await_end(self, update: Update) -> None:
        deadline = time.monotonic() + _UPDATE_SECONDS
        while not update.has_ended():
            if update.has_failed or time.monotonic() > deadline:
                raise _NotSaved(f"The update of step {update.step} is only half done.")
            time.sleep(0.01)

    def _write(self, update: Update) -> bool:
        """False if another update has begun meanwhile. Nothing that was read after that is written."""
        checkpoints, final = self.output.checkpoints, self.output.checkpoints.at(update.step)
        # Another survivor may be saving too: into a draft of its own on a disk, and the same bytes to a store.
        draft = (checkpoints.folder / uuid.uuid4().hex).draft() if isinstance(final, LocalLocation) else final
        values = self.state.values()
        values["optimizer_groups"] = update.optimizer_groups
        values["tally"] = self.metrics.tally_at(update.step)
        files = {}
        for group, shards in self.state.shards().items():
            for name, file in split_into_files(group, shards).items():
                tensors = self.state.exchange.gather({self.control.rank: file})
                if self.updates.latest() is not update:
                    return False
                files[name] = write_tensors(draft / name, tensors)
        for mark in (DIVERGED, SOUND, FINISHED):  # in a store, those of an earlier checkpoint of this step
            (draft / mark).remove()
        marker = Marker(step=update.step, provenance=self.plan.provenance, files=dict(sorted(files.items())), **values)
        checkpoints.commit(marker, draft)
        log.warning("Rank %s has saved the last finished step as %s.", self.control.me, final)
        retention = Retention(self.output, self.plan.config.checkpoint.keep, update.step)
        retention.prune(self.state.progress.health)
        return True
