"""Which checkpoints a run keeps."""

from contextlib import suppress
from typing import NamedTuple

from trainer.checkpoint.format import DamagedCheckpoint, Marker
from trainer.checkpoint.output import Output
from trainer.checkpoint.progress import Health
from trainer.checkpoint.scores import best_of, saved_scores


class _Occasion(NamedTuple):
    """Why a checkpoint was saved. With neither, it was for the clock, a stop, a failure or a validation loss."""

    is_scheduled: bool
    is_last: bool

    @classmethod
    def of(cls, marker: Marker) -> "_Occasion":
        config = marker.provenance.config
        is_last = marker.step == config["train"]["steps"]
        return cls(is_last or marker.step % config["checkpoint"]["every"] == 0, is_last)


class Retention:
    def __init__(self, output: Output, keep: int, start: int) -> None:
        """`start` is the newest step whose checkpoint is intact."""
        self._checkpoints = output.checkpoints
        self._keep = keep
        self._newest = start
        self.scores = [score for score in saved_scores(output) if start and score["step"] <= start]
        self._damaged = {step for step in self._checkpoints.steps() if step > start}
        self._occasions: dict[int, _Occasion] = {}

    def add(self, marker: Marker) -> None:
        self._newest = marker.step
        self._damaged.discard(marker.step)
        self._occasions[marker.step] = _Occasion.of(marker)

    def prune(self, health: Health) -> None:
        """Saves by the clock may be many between two scheduled ones, and must not push those out."""
        good = self._good_checkpoints()
        scheduled = [step for step, occasion in good.items() if occasion.is_scheduled]
        kept = {self._newest, *scheduled[-self._keep :]}
        for step in reversed(good):
            if len(kept) < self._keep:
                kept.add(step)

        kept.update(step for step, occasion in good.items() if occasion.is_last)
        kept.update(self._checkpoints.finished_steps() & good.keys())
        kept.update([health.passed_step, health.sound_step, health.before_blow_up])
        if best := best_of(self.scores):
            kept.add(best["step"])
        self._checkpoints.keep_only(kept, up_to=self._newest)

    def _good_checkpoints(self) -> dict[int, _Occasion]:
        """By step, the oldest first."""
        steps = [step for step in self._checkpoints.steps() if step <= self._newest and step not in self._damaged]
        for step in set(steps) - self._occasions.keys():
            with suppress(DamagedCheckpoint):
                marker = self._checkpoints.open(step).marker
                if marker.step == step:
                    self._occasions[step] = _Occasion.of(marker)
        return {step: self._occasions[step] for step in steps if step in self._occasions}
