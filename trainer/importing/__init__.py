"""`steadytune import`: convert another trainer's config to ours, and report what became of each of its keys."""

import re
from pathlib import Path
from typing import Any

from trainer.config.new_file import check_is_new
from trainer.errors import UsageError
from trainer.importing import kohya, simpletuner
from trainer.importing.draft import Draft, Imported
from trainer.importing.files import read_document
from trainer.importing.writing import describe, render
from trainer.storage import LocalLocation

__all__ = ["Imported", "describe", "import_config"]

_KOHYA = re.compile(
    r"(network_|max_train_|train_|optimizer_|lr_|save_)\w+"
    r"|datasets|dataset_config|learning_rate|pretrained_model_name_or_path"
)
_SIMPLETUNER = re.compile(r"--\w+|model_family|model_flavour|data_backend_config")


def import_config(file: Path, out: Path) -> Imported:
    check_is_new(out)
    document, is_json = read_document(file)
    if _is_simpletuner(document, file, is_json=is_json):
        draft = Draft("SimpleTuner", file)
        simpletuner.convert(draft, document)
    else:
        draft = Draft("kohya", file)
        kohya.convert(draft, document)
    values, result = draft.finish(out)
    LocalLocation(out).write(render(values, result))
    return result


def _is_simpletuner(document: Any, file: Path, *, is_json: bool) -> bool:
    if isinstance(document, list):
        return True
    names = [*document, *(name for section in document.values() if isinstance(section, dict) for name in section)]
    if any(map(_SIMPLETUNER.fullmatch, document)):
        return True
    if is_json and "optimizer_args" in document:
        raise UsageError(
            f"{file} holds the kohya_ss GUI's own settings. Import the TOML that the GUI writes into the output "
            "folder when it starts training, or on `Print training command`."
        )
    if not any(map(_KOHYA.fullmatch, names)):
        raise UsageError(f"{file} is neither kohya's training or data set file nor SimpleTuner's config or data file.")
    return is_json and "datasets" not in document
