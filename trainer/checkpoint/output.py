"""The folder or URL that a run writes to."""

import logging
import re
import uuid
from dataclasses import dataclass, field, replace
from typing import Self

from trainer.base.errors import UsageError
from trainer.checkpoint.folder import Checkpoints
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.rendezvous import launcher_restarts
from trainer.cluster.visibility import ranks_sharing
from trainer.config import Config
from trainer.methods.lora.files import DIFFUSERS_FILE
from trainer.storage import Location, StorageError

log = logging.getLogger(__name__)

METRICS_LOG, CALLBACKS_LOG, SAMPLES_LOG = "metrics.jsonl", "callbacks.jsonl", "samples/index.jsonl"


@dataclass(frozen=True)
class Output:
    root: Location
    writers: list[int] = field(default_factory=lambda: [0])
    """The ranks that see rank 0's folder, after `with_writers`."""

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.locate(config.output_dir))

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.root / "checkpoints")

    @property
    def export(self) -> Location:
        return self.root / "export"

    def snapshot(self, step: int) -> Location:
        return self.export / f"step-{step}"

    @property
    def named_snapshots(self) -> Location:
        return self.export / "snapshots"

    def snapshot_steps(self) -> list[int]:
        found = (re.fullmatch(rf"step-(\d+)/{re.escape(DIFFUSERS_FILE)}", file.path) for file in self.export.files())
        return sorted(int(match[1]) for match in found if match)

    def check_writable(self) -> None:
        """Try writing to the folder, without disturbing a run that has claimed it."""
        trial = self.root / f".{uuid.uuid4().hex}"
        try:
            trial.write(b"")
            trial.remove()
        except StorageError as error:
            raise UsageError(f"output_dir: {error}") from None

    def with_writers(self, control: ControlPlane) -> Self:
        """Find the ranks that see rank 0's folder. Refuses to go on if another host has a later checkpoint."""
        writers = ranks_sharing(control, self.root)
        if len(writers) < control.size:
            newest = control.all_gather(max(self.checkpoints.steps(), default=0), int)
            if max(newest) > newest[0]:
                holder, rank0 = control.members[newest.index(max(newest))], control.members[0]
                raise UsageError(
                    f"Rank {holder} has {self.checkpoints.at(max(newest))}, but rank {rank0} reads the checkpoints, "
                    f"and has {f'only step {newest[0]}' if newest[0] else 'none'} there. Make that host machine 0, "
                    "copy the folder across, or set output_dir to a URL."
                )
            if control.is_rank0 and launcher_restarts():
                log.warning(
                    "Not every host sees %s. If the launcher restarts this job without rank 0's host, or with another "
                    "as rank 0, it cannot resume. An elastic job needs a shared folder or a URL.",
                    self.root,
                )
        return replace(self, writers=writers)
