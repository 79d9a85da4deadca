"""Writing a checkpoint: in files of bounded size, by all ranks that can, and to a store while training goes on."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.digests import digest_values
from trainer.checkpoint.files import in_rounds, split_into_files, write_tensors
from trainer.checkpoint.folder import FINISHED, SOUND
from trainer.checkpoint.format import Marker, Provenance
from trainer.checkpoint.full_disk import SpaceWait
from trainer.checkpoint.output import Output
from trainer.checkpoint.progress import Health
from trainer.checkpoint.retention import Retention
from trainer.checkpoint.scores import Score, best_of, write_score
from trainer.cluster.signals import StopRequest
from trainer.parallel.group import Group
from trainer.parallel.shards import Shard, ShardExchange
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)

SAVING = "saving a checkpoint"


@dataclass
class _Save:
    marker: Marker
    """Its `files` are filled in at the commit."""
    checksums: dict[str, Future[int]] = field(default_factory=dict)
    uploads: list[Future[None]] = field(default_factory=list)


class State(Protocol):
    @property
    def exchange(self) -> ShardExchange: ...

    def shards(self) -> Mapping[str, Mapping[str, Shard]]:
        """This rank's shards, by group and name."""

    def values(self) -> dict[str, Any]:
        """The state that is not tensors, as fields of the marker."""


class Saver:
    """Every rank makes every call. The output's writers divide a checkpoint's files."""

    def __init__(self, output: Output, group: Group, state: State, provenance: Provenance, start: int) -> None:
        self._checkpoints, self._group, self._control = output.checkpoints, group, group.control
        self._writers, self._state, self._provenance = output.writers, state, provenance
        self._writer, self._uploader = Background(), Background()
        self._unfinished: _Save | None = None
        self.latest = self.committed = start
        self.signals = StopRequest()
        """Those that may end a wait for disk space."""
        self._unsettled: Health | None = None
        self.last_saved = time.monotonic()
        keep = provenance.config["checkpoint"]["keep"]
        self._retention = Retention(output, keep, start) if self._control.is_rank0 else None
        self._spool: LocalLocation | None = None
        if not isinstance(output.root, LocalLocation):
            # Named after the run, so that the next start clears what a killed one left.
            name = f"steadytune-{digest_values(output.root.address)}-{self._control.rank}"
            self._spool = LocalLocation(Path(tempfile.gettempdir(), name))
            self._spool.remove()

    def save(self, step: int) -> None:
        """Returns once the tensors are on a disk. `poll` or `finish` commits a save that still has to be uploaded."""
        if step <= self.latest:
            return
        self.finish()
        self.latest = step
        with activity.phase(SAVING):
            self._control.on_rank0(lambda: self._checkpoints.clear_draft(step))
            self._until_written(partial(self._write, step), self._bytes_needed(), partial(self._discard, step))
        if not self._spool:
            self.finish()
        self.last_saved = time.monotonic()

    def add_score(self, score: Score) -> None:
        """Store a validation loss with its step's checkpoint. The best step gets a checkpoint if it has none."""
        self.finish()  # while the best step is still one that has a checkpoint
        scores = self._retention.scores if self._retention else []
        scores.append(score)
        if self._control.on_rank0(lambda: best_of(scores) is score, bool):
            self.save(score["step"])
        if self.latest == score["step"] > 0:
            self._write_on_rank0(partial(write_score, self._checkpoints, score, scores))

    def settle(self, health: Health) -> None:
        """Record whether the latest checkpoint is sound, and prune those that it replaces, once it is committed."""
        self._unsettled = health
        if not self._unfinished:
            self._settle()

    def mark_finished(self, step: int) -> None:
        self.finish()
        self._write_on_rank0(partial(self._checkpoints.mark, step, FINISHED))

    def mark_diverged(self, since: int, reason: str) -> int:
        """Returns the step from which the run will resume."""
        self.finish()
        with activity.phase(SAVING):
            return self._control.on_rank0(lambda: self._checkpoints.mark_diverged(since, reason), int)

    def poll(self) -> None:
        if self._unfinished and not self._group.largest(not all(u.done() for u in self._unfinished.uploads)):
            self.finish()

    def finish(self) -> None:
        if (save := self._unfinished) is None:
            return
        with activity.phase(SAVING):
            self._wait(save.uploads)
            own = {name: checksum.result() for name, checksum in save.checksums.items()}
            shares = self._control.all_gather(own, dict[str, int])
            files = dict(sorted(item for share in shares for item in share.items()))
            marker = save.marker.model_copy(update={"files": files})
            self._write_on_rank0(partial(self._commit, marker))
        self._unfinished = None
        self.committed = marker.step
        if self._spool:
            self._spool.remove()
        self._settle()

    def _write(self, step: int) -> None:
        """Write this rank's files. It takes part in every exchange even if one cannot be written, and raises after."""
        save = _Save(Marker(step=step, provenance=self._provenance, files={}, **self._state.values()))
        self._unfinished = save
        draft = self._checkpoints.at(step).draft()
        for name, tensors in self._own_files():
            wait(save.checksums.values())  # so that at most two files are in memory
            if any(written.exception() for written in save.checksums.values()):
                continue
            save.checksums[name] = self._writer.submit(write_tensors, (self._spool or draft) / name, tensors)
            if self._spool:
                spooled = self._spool / name
                save.uploads.append(self._uploader.submit(_upload, save.checksums[name], spooled, draft / name))
        self._wait(save.checksums.values())

    def _discard(self, step: int) -> None:
        """Give back the space of a save that did not fit. Meanwhile the logs and the other programs may need it."""
        save, self._unfinished = self._unfinished, None
        if save and self._spool:
            wait(save.uploads)
            self._spool.remove()
        elif self._control.is_rank0:
            self._checkpoints.clear_draft(step)

    def _bytes_needed(self) -> int:
        """The space that a save takes on this rank's disk."""
        total = sum(shard.layout.nbytes for shards in self._state.shards().values() for shard in shards.values())
        return total // len(self._writers) if self._spool else total

    def _commit(self, marker: Marker) -> None:
        self._checkpoints.commit(marker, self._checkpoints.at(marker.step).draft())
        if self._retention:
            self._retention.add(marker)
        log.info("Saved %s", self._checkpoints.at(marker.step))

    def _settle(self) -> None:
        health, self._unsettled = self._unsettled, None
        if health:
            self._write_on_rank0(partial(self._mark_and_prune, health))

    def _mark_and_prune(self, health: Health) -> None:
        if health.sound_step == self.committed > 0:
            self._checkpoints.mark(self.committed, SOUND)
        if self._retention:
            self._retention.prune(health)

    def _write_on_rank0(self, write: Callable[[], None]) -> None:
        """For the small files, which may be the ones that a disk has no room for."""
        with activity.phase(SAVING):
            self._until_written(write if self._control.is_rank0 else lambda: None)

    def _until_written(self, write: Callable[[], None], size: int = 0, undo: Callable[[], None] = lambda: None) -> None:
        disk = self._spool or self._checkpoints.folder
        SpaceWait(self._control, self.signals, disk, size, self.latest, self.committed).until_written(write, undo)

    def _own_files(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The files that this rank writes. Meanwhile it sends its shards of the others' files."""
        for group, shards in self._state.shards().items():
            files = split_into_files(group, shards)
            for names in in_rounds(group, list(files), self._writers):
                tensors = self._state.exchange.gather({rank: files[name] for rank, name in names.items()})
                activity.current().advance(0)
                if name := names.get(self._control.rank):
                    yield name, tensors

    def _wait(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.result()
            activity.current().advance(0)


def _upload(written: Future[int], spooled: LocalLocation, target: Location) -> None:
    written.result()
    target.upload(spooled.path)
    spooled.remove()
