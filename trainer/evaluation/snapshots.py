"""Exporting the LoRA during training."""

from trainer.base import activity
from trainer.base.text import as_file_name
from trainer.checkpoint.selection import adapters_in
from trainer.export import draft_export
from trainer.export.metadata import title_of
from trainer.model.trained import Trained
from trainer.storage.placing import write_over
from trainer.training.callbacks import Callback, EvalContext


class SnapshotCallback(Callback):
    def is_due(self, step: int) -> bool:
        return step > 0 and self.plan.is_due(step, self.plan.config.export.every)

    def is_done(self, step: int) -> bool:
        return bool((self.output.named_snapshots / self._copy_name(step)).info())

    def run(self, step: int, context: EvalContext) -> None:
        config, state = self.plan.config, context.state
        with activity.phase("exporting"):
            is_averaged = config.export.averaged and state.shards()["averaged"]
            weights = state.on_rank0("averaged" if is_averaged else "weights").items()

            def write() -> None:
                trained = Trained(step, adapters_in(weights, self.family, self.plan.provenance), config=config)
                folder = self.output.snapshot(step)
                with draft_export(config, self.family, trained, folder, ["lora"]) as draft:
                    for name in draft.names:
                        write_over(folder, name, (draft.folder / name).read())
                    for_comfy = (draft.folder / draft.names[-1]).read()
                write_over(self.output.named_snapshots, self._copy_name(step), for_comfy)

            context.engine.group.control.on_rank0(write)

    def _copy_name(self, step: int) -> str:
        """The name of a copy that can lie in one folder with other steps' and other runs'."""
        return f"{as_file_name(title_of(self.plan.config))}-step-{step}.safetensors"
