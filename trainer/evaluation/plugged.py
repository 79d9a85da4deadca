"""A plug-in's callback as one of the loop's."""

import logging
from dataclasses import dataclass

from trainer import plugins
from trainer.base import activity
from trainer.base.entry_points import check_options_are_given, load_plugin
from trainer.base.errors import UsageError
from trainer.checkpoint.output import CALLBACKS_LOG
from trainer.config import Config
from trainer.report.history import CALLBACKS_FIELDS
from trainer.storage.json_lines import read_lines
from trainer.training.callbacks import Callback, EvalContext

log = logging.getLogger(__name__)


def create_plugin(config: Config, name: str) -> plugins.Callback:
    kind = load_plugin("callbacks", name, key := f"callbacks.{name}")
    if not (isinstance(kind, type) and issubclass(kind, plugins.Callback)):
        raise UsageError(f"{key} should be a subclass of trainer.plugins.Callback, but is {kind!r}.")
    check_options_are_given(config.callbacks[name], key)
    try:
        plugin = kind(**config.callbacks[name] or {})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key}: the plug-in cannot be built with these options: {error}") from None
    if not (isinstance(plugin.every, int) and plugin.every > 0):
        raise UsageError(f"{key}: the plug-in's `every` should be a number of steps, but is {plugin.every!r}.")
    return plugin


@dataclass
class PluggedCallback(Callback):
    """Its failure costs only a warning, as a tracker's does."""

    name: str
    plugin: plugins.Callback

    def is_due(self, step: int) -> bool:
        return step > 0 and self.plan.is_due(step, self.plugin.every)

    def is_done(self, step: int) -> bool:
        lines = read_lines(self.output.root / CALLBACKS_LOG, CALLBACKS_FIELDS)
        return any((line["step"], line["name"]) == (step, self.name) for line in lines)

    def run(self, step: int, context: EvalContext) -> None:
        control = context.engine.group.control
        with activity.phase(f"running the callback {self.name}"):
            weights = context.state.on_rank0("weights") if self.plugin.needs_weights else {}
            event = plugins.Step(number=step, steps=self.plan.steps, config=self.plan.config, weights=weights)
            control.on_rank0(lambda: self._call(event, context))

    def _call(self, step: plugins.Step, context: EvalContext) -> None:
        assert context.recorder
        try:
            values = {f"{self.name}/{key}": float(value) for key, value in (self.plugin.on_step(step) or {}).items()}
        except Exception as error:
            log.warning("The callback %s has failed at step %d, and the run goes on: %r", self.name, step.number, error)
        else:
            context.recorder.callback(step.number, self.name, values)
