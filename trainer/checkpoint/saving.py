"""Writing a checkpoint: in parts of bounded size, by all ranks that can, and to a store while training goes on."""

import logging
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from torch import Tensor

from trainer import activity
from trainer.checkpoint.format import Marker, Provenance
from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import Score, best_of, saved_scores, write_score
from trainer.concurrency import Background
from trainer.digests import digest_values
from trainer.parallel.group import Group
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)

PART_BYTES = 256 << 20

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass
class _Save:
    marker: Marker
    """Its `files` are filled in at the commit."""
    checksums: dict[str, Future[int]] = field(default_factory=dict)
    uploads: list[Future[None]] = field(default_factory=list)


class State(Protocol):
    def tensors(self) -> Mapping[str, NamedTensors]:
        """The unsharded tensors by group, gathered as they are iterated."""

    def values(self) -> dict[str, Any]:
        """The state that is not tensors, as fields of the marker."""


class Saver:
    """Every rank makes every call. The output's writers take a checkpoint's files in turn."""

    def __init__(self, output: Output, group: Group, state: State, provenance: Provenance, start: int) -> None:
        self._output, self._checkpoints, self._group, self._control = output, output.checkpoints, group, group.control
        self._writers, self._state, self._provenance = output.writers, state, provenance
        self._writer, self._uploader = Background(), Background()
        self._unfinished: _Save | None = None
        self._latest, is_rank0 = start, self._control.is_rank0
        self._scores = [score for score in saved_scores(output) if score["step"] <= start] if is_rank0 else []
        self._damaged = {step for step in self._checkpoints.steps() if step > start} if is_rank0 else set()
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
        with activity.phase("saving a checkpoint"):
            self._control.on_rank0(lambda: self._begin(step))
            for name, tensors in self._own_parts(self._state.tensors()):
                self._wait(save.checksums.values())  # so that at most two parts are in memory
                save.checksums[name] = self._writer.submit(_write, (self._spool or draft) / name, tensors)
                if self._spool:
                    spooled = self._spool / name
                    save.uploads.append(self._uploader.submit(_upload, save.checksums[name], spooled, draft / name))
            self._wait(save.checksums.values())
        self._unfinished = save
        if not self._spool:
            self.finish()

    def add_score(self, score: Score) -> None:
        """Store a validation loss with its step's checkpoint. The best step gets a checkpoint if it has none."""
        self.finish()  # while the best step is still one that has a checkpoint
        self._scores.append(score)
        if self._control.on_rank0(lambda: best_of(self._scores) is score, bool):
            self.save(score["step"])
        if self._control.is_rank0 and self._latest == score["step"] > 0:
            write_score(self._checkpoints, score)

    def poll(self) -> None:
        if self._unfinished and not self._group.largest(not all(u.done() for u in self._unfinished.uploads)):
            self.finish()

    def finish(self) -> None:
        if (save := self._unfinished) is None:
            return
        with activity.phase("saving a checkpoint"):
            self._wait(save.uploads)
            own = {name: checksum.result() for name, checksum in save.checksums.items()}
            shares = self._control.all_gather(own, dict[str, int])
            files = dict(sorted(item for share in shares for item in share.items()))
            marker = save.marker.model_copy(update={"files": files})
            self._control.on_rank0(lambda: self._commit(marker))
        self._unfinished = None
        if self._spool:
            self._spool.remove()

    def _begin(self, step: int) -> None:
        self._output.check_still_ours()
        self._checkpoints.clear_draft(step)

    def _commit(self, marker: Marker) -> None:
        self._output.check_still_ours()
        self._checkpoints.commit(marker)
        self._damaged.discard(marker.step)
        keep = self._provenance.config["checkpoint"]["keep"]
        best = best_of(self._scores)
        self._checkpoints.keep_newest(keep, marker.step, self._damaged, best["step"] if best else None)
        log.info("Saved %s", self._checkpoints.at(marker.step))

    def _own_parts(self, groups: Mapping[str, NamedTensors]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The files that this rank writes. Every rank iterates over every tensor, since gathering is a collective."""
        turn = 0
        for group, tensors in groups.items():
            part: dict[str, Tensor] = {}
            number = size = 0
            for name, tensor in tensors:
                if size >= PART_BYTES:
                    yield from [(f"{group}-{number:05}.safetensors", part)] if part else ()
                    part, size, number, turn = {}, 0, number + 1, turn + 1
                if self._writers[turn % len(self._writers)] == self._control.rank:
                    part[name] = tensor.to("cpu", copy=True).contiguous()
                size += tensor.nbytes
                activity.current().advance(0)
            yield from [(f"{group}-{number:05}.safetensors", part)] if part else ()
            turn += 1

    def _wait(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.result()
            activity.current().advance(0)


def _write(file: Location, tensors: dict[str, Tensor]) -> int:
    data = safetensors.torch.save(tensors)
    file.write(data)
    return zlib.crc32(data)


def _upload(written: Future[int], spooled: LocalLocation, target: Location) -> None:
    written.result()
    target.upload(spooled.path)
    spooled.remove()
