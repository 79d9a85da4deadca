"""Exporting the LoRA during training."""

from trainer.base import activity
from trainer.base.text import as_file_name
from trainer.callback import Callback, Step
from trainer.checkpoint.output import Output
from trainer.config import Config
from trainer.export import draft_export
from trainer.export.metadata import title_of
from trainer.export.selection import adapters_in
from trainer.families import Family
from trainer.methods.trained import Trained
from trainer.storage.placing import write_over
from trainer.training.trainer import Trainer


class SnapshotCallback(Callback):
    """All ranks hand their shards to rank 0, and wait while it writes and checks the files."""

    runs_on_every_rank = True

    def __init__(self, every: int, config: Config, output: Output) -> None:
        self.every = every
        self._config = config
        self._output = output

    def on_step(self, step: Step) -> None:
        trainer: Trainer = step.trainer
        with activity.phase("exporting"):
            is_averaged = self._config.export.averaged and trainer.state.has_average
            weights = trainer.state.on_rank0("averaged" if is_averaged else "weights")

            def write() -> None:
                lora = adapters_in(weights.items(), trainer.family, trainer.plan.provenance)
                self._write(step.number, Trained(step.number, lora, config=self._config), trainer.family)

            trainer.control.on_rank0(write)

    def has_results_for(self, step: int) -> bool:
        copy = self._output.named_snapshots / self._copy_name(step)
        return copy.info() is not None

    def _write(self, step: int, trained: Trained, family: Family) -> None:
        folder = self._output.snapshot(step)
        with draft_export(self._config, family, trained, folder, ["lora"]) as draft:
            for name in draft.names:
                write_over(folder, name, (draft.folder / name).read())
            for_comfy = (draft.folder / draft.names[-1]).read()
        write_over(self._output.named_snapshots, self._copy_name(step), for_comfy)

    def _copy_name(self, step: int) -> str:
        """The name of a second copy, which can lie in one folder with those of other steps and runs."""
        return f"{as_file_name(title_of(self._config))}-step-{step}.safetensors"
