"""Exporting the LoRA during training."""

from trainer import activity
from trainer.checkpoint.selection import adapters_in
from trainer.export.lora import export_lora, lora_file_names
from trainer.model.trained import Trained
from trainer.training.callbacks import Callback, EvalContext


class SnapshotCallback(Callback):
    def is_due(self, step: int) -> bool:
        return bool(step and (every := self.plan.config.export.every) and step % every == 0)

    def is_done(self, step: int) -> bool:
        return all((self.output.snapshot(step) / name).info() for name in lora_file_names(self.family))

    def run(self, step: int, context: EvalContext) -> None:
        config, groups = self.plan.config, context.state.tensors()
        with activity.phase("exporting"):
            averaged = [(name, t.cpu()) for name, t in groups["averaged"]] if config.export.averaged else []
            weights = averaged or [(name, t.cpu()) for name, t in groups["weights"]]

            def write() -> None:
                trained = Trained(step, adapters_in(weights, self.family, self.plan.provenance))
                export_lora(config, self.family, trained, self.output.snapshot(step))

            context.engine.group.control.on_rank0(write)
