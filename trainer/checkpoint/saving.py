"""Writing a checkpoint: in files of bounded size, by all ranks that can, and to a store while training goes on."""

import logging
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from trainer import activity
from trainer.checkpoint.files import in_rounds, split_into_files, write_tensors
from trainer.checkpoint.format import Marker, Provenance
from trainer.checkpoint.output import Output
from trainer.checkpoint.retention import Retention
from trainer.checkpoint.scores import Score, best_of, write_score
from trainer.concurrency import Background
from trainer.digests import digest_values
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
        self._latest = self.committed = start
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
        if step <= self._latest:
            return
        self.finish()
        self._latest = step
        save = _Save(Marker(step=step, provenance=self._provenance, files={}, **self._state.values()))
        draft = self._checkpoints.at(step).draft()
        with activity.phase(SAVING):
            self._control.on_rank0(lambda: self._checkpoints.clear_draft(step))
            for name, tensors in self._own_files():
                self._wait(save.checksums.values())  # so that at most two files are in memory
                save.checksums[name] = self._writer.submit(write_tensors, (self._spool or draft) / name, tensors)
                if self._spool:
                    spooled = self._spool / name
                    save.uploads.append(self._uploader.submit(_upload, save.checksums[name], spooled, draft / name))
            self._wait(save.checksums.values())
        self._unfinished = save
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
        if self._control.is_rank0 and self._latest == score["step"] > 0:
            write_score(self._checkpoints, score, scores)

    def confirm(self, finite_step: int) -> None:
        """Record the latest step whose gradient was finite."""
        if self._retention:
            self._retention.confirm(finite_step)

    def mark_diverged(self, since: int) -> None:
        self.finish()
        with activity.phase(SAVING):
            self._control.on_rank0(lambda: self._checkpoints.mark_diverged(since))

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
            self._control.on_rank0(lambda: self._commit(marker))
        self._unfinished, self.committed = None, marker.step
        if self._spool:
            self._spool.remove()

    def _commit(self, marker: Marker) -> None:
        self._checkpoints.commit(marker, self._checkpoints.at(marker.step).draft())
        if self._retention:
            self._retention.add(marker.step)
        log.info("Saved %s", self._checkpoints.at(marker.step))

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
