"""`steadytune import`: convert another trainer's config to ours, and report what became of each of its keys."""

from pathlib import Path

from trainer.commands.importing import ai_toolkit, kohya, onetrainer, simpletuner
from trainer.commands.importing.detection import detect_trainer
from trainer.commands.importing.draft import Draft, Imported
from trainer.commands.importing.files import read_document
from trainer.commands.importing.writing import describe, render
from trainer.config.writing import check_is_new
from trainer.storage import LocalLocation

__all__ = ["Imported", "describe", "import_config"]

_CONVERTERS = {
    "kohya": kohya.convert,
    "SimpleTuner": simpletuner.convert,
    "ai-toolkit": ai_toolkit.convert,
    "OneTrainer": onetrainer.convert,
}


def import_config(file: Path, out: Path) -> Imported:
    check_is_new(out)
    document, syntax = read_document(file)
    draft = Draft(detect_trainer(file, document, syntax), file)
    _CONVERTERS[draft.trainer](draft, document)
    values, result = draft.finish(out)
    LocalLocation(out).write(render(values, result))
    return result
