"""The loop's callbacks: validation, snapshots, samples, and those of plug-ins."""

from trainer.checkpoint.output import Output
from trainer.evaluation.plugged import PluggedCallback, create_plugin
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
        ValidationCallback: plan.held_out,
        SnapshotCallback: config.export.every and config.method == "lora",
        SampleCallback: config.sample.every,
    }
    own = [kind(plan, family, output) for kind, is_wanted in wanted.items() if is_wanted]
    return own + [PluggedCallback(plan, family, output, name, create_plugin(config, name)) for name in config.callbacks]
