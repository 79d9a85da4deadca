"""Exporting the LoRA during training."""

from trainer import activity
from trainer.checkpoint.selection import adapters_in
from trainer.export.lora import export_lora
from trainer.export.metadata import title_of
from trainer.model.trained import Trained
from trainer.storage import Location
from trainer.text import as_file_name
from trainer.training.callbacks import Callback, EvalContext


class SnapshotCallback(Callback):
    def is_due(self, step: int) -> bool:
        return step > 0 and self.plan.is_due(step, self.plan.config.export.every)

    def is_done(self, step: int) -> bool:
        return bool(self._named(step).info())

    def run(self, step: int, context: EvalContext) -> None:
        config, state = self.plan.config, context.state
        with activity.phase("exporting"):
            is_averaged = config.export.averaged and state.shards()["averaged"]
            weights = state.on_rank0("averaged" if is_averaged else "weights").items()

            def write() -> None:
                trained = Trained(step, adapters_in(weights, self.family, self.plan.provenance), config=config)
                *_, for_comfy = export_lora(config, self.family, trained, self.output.snapshot(step))
                self._named(step).write(for_comfy.read())

            context.engine.group.control.on_rank0(write)

    def _named(self, step: int) -> Location:
        """A copy that can lie in one folder with other steps' and other runs'."""
        return self.output.named_snapshots / f"{as_file_name(title_of(self.plan.config))}-step-{step}.safetensors"
