"""Which checkpoints a run keeps: the newest, the best, and one whose weights are known to be sound."""

from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import best_of, saved_scores


class Retention:
    def __init__(self, output: Output, keep: int, start: int) -> None:
        """`start` is the newest step whose checkpoint is intact."""
        self._checkpoints, self._keep, self._newest = output.checkpoints, keep, start
        self.scores = [score for score in saved_scores(output) if start and score["step"] <= start]
        self._damaged = {step for step in self._checkpoints.steps() if step > start}
        self._sound_before, self._holds_spare = 0, False

    def add(self, step: int) -> None:
        """Prune the checkpoints that this one replaces."""
        self._newest = step
        self._damaged.discard(step)
        self._prune()

    def confirm(self, finite_step: int) -> None:
        """Record that this step's gradient was finite. Only that shows that the weights before it have not diverged."""
        self._sound_before = finite_step
        if self._holds_spare and finite_step > self._newest:
            self._prune()

    def _prune(self) -> None:
        good = [step for step in self._checkpoints.steps() if step <= self._newest and step not in self._damaged]
        best = best_of(self.scores)
        kept = {*good[-self._keep :], *([best["step"]] if best else [])}
        sound = [step for step in good if step < self._sound_before][-1:] if self._sound_before else good
        self._holds_spare = not kept.issuperset(sound)
        self._checkpoints.keep_only({*kept, *sound}, up_to=self._newest)
