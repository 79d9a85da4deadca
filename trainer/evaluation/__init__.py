"""The loop's callbacks: validation, snapshots and samples."""

from trainer.checkpoint.output import Output
from trainer.evaluation.samples import SampleCallback
from trainer.evaluation.snapshots import SnapshotCallback
from trainer.evaluation.validation import ValidationCallback
from trainer.families import Family
from trainer.training.callbacks import Callback
from trainer.training.plan import RunPlan


def create_callbacks(plan: RunPlan, family: Family, output: Output) -> list[Callback]:
    """The callbacks that the config asks for, in the order in which they run."""
    config = plan.config
    wanted: dict[type[Callback], object] = {
        ValidationCallback: config.validation.split,
        SnapshotCallback: config.export.every,
        SampleCallback: config.sample.every,
    }
    return [kind(plan, family, output) for kind, is_wanted in wanted.items() if is_wanted]
