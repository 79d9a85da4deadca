"""ai-toolkit. The defaults in this package are those of its config classes, which its web interface overrides."""

from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.ai_toolkit.data import put_data
from trainer.commands.importing.ai_toolkit.model import architecture, put_memory_options, put_model
from trainer.commands.importing.ai_toolkit.network import put_adapter, put_network
from trainer.commands.importing.ai_toolkit.noise import put_noise
from trainer.commands.importing.ai_toolkit.optimizing import put_optimizing, put_steps
from trainer.commands.importing.ai_toolkit.outputs import put_outputs, put_samples
from trainer.commands.importing.ai_toolkit.tables import (
    EDITORS,
    JOB_REFUSALS,
    LEFTOVERS,
    PROCESS_REFUSALS,
    SAME_MEANING,
    TRAIN_REFUSALS,
)
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.pairs import note_reference_size
from trainer.commands.importing.refusals import refuse_unsupported
from trainer.commands.importing.training import put_precision

_MAX_NAME_LENGTH = 255


def convert(draft: Draft, document: Any) -> None:
    top = draft.table(draft.files[0], "", document, LEFTOVERS)
    refuse_unsupported(top, JOB_REFUSALS)
    config = draft.section(top, "config", LEFTOVERS)
    name = _short_text(config, "name")
    process = _process(draft, config, name.value)
    trigger = _short_text(process, "trigger_word")
    model, train = draft.section(process, "model", LEFTOVERS), draft.section(process, "train", LEFTOVERS)

    family = put_model(draft, model)
    put_adapter(draft, process, train, family)
    refuse_unsupported(train, TRAIN_REFUSALS)
    draft.put_output_dir(process.get("training_folder", Path), name.value, name)
    draft.copy("seed", process.get("training_seed", int))
    batch = put_data(draft, process, train, trigger)
    if (arch := architecture(model)) in EDITORS:
        note_reference_size(draft, EDITORS[arch][1])
    per_step = put_steps(draft, train, batch)
    put_precision(draft, "train.precision", train.get("dtype", str, "fp32"))
    draft.copy_all(train, SAME_MEANING)
    put_network(draft, process, train, family)
    put_optimizing(draft, train, per_step)
    put_noise(draft, train, family)
    put_outputs(draft, process, per_step)
    put_samples(draft, process, train, trigger.value, per_step)
    put_memory_options(draft, model)
    if "${" in str([draft.values, draft.sources]):
        draft.notes.append("${NAME} is expanded only in paths here. Anywhere else, replace it with its value.")


def _process(draft: Draft, config: Table, name: str | None) -> Table:
    """The one process, with the run's name in place of `[name]`. Its keys are reported without a prefix."""
    processes = config.get("process", list, []).value
    del config.keys["process"]
    if len(processes) != 1:
        raise UsageError(f"{config.file}: config.process should list one process. Import each from a file of its own.")
    process = draft.table(config.file, "", _named(processes[0], name or "[name]"), LEFTOVERS)
    refuse_unsupported(process, PROCESS_REFUSALS)
    return process


def _named(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _named(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [_named(item, name) for item in value]
    return value.replace("[name]", name) if isinstance(value, str) else value


def _short_text(table: Table, name: str) -> Key:
    """A key whose text replaces a placeholder, any number of times."""
    if len((key := table.get(name, str)).value or "") > _MAX_NAME_LENGTH:
        raise table.mistake(key, f"at most {_MAX_NAME_LENGTH} characters")
    return key
