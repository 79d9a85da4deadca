"""OneTrainer. The defaults in this package are those of its config classes, to which a preset adds a few keys."""

from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.counting import steps_per_epoch
from trainer.commands.importing.draft import Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import Table
from trainer.commands.importing.onetrainer.adapters import put_adapters
from trainer.commands.importing.onetrainer.data import put_concepts
from trainer.commands.importing.onetrainer.model import put_memory_options, put_model, put_text_encoders
from trainer.commands.importing.onetrainer.noise import put_loss, put_noise
from trainer.commands.importing.onetrainer.optimizing import put_optimizing
from trainer.commands.importing.onetrainer.outputs import put_outputs, put_samples
from trainer.commands.importing.onetrainer.tables import FAMILIES, LEFTOVERS, REFUSALS
from trainer.commands.importing.refusals import Job, refuse_unsupported, unsupported
from trainer.commands.importing.training import put_batch, put_precision


def convert(draft: Draft, document: Any) -> None:
    if isinstance(document, list):
        _convert_list(draft, document)
        return
    args = draft.table(draft.files[0], "", document, LEFTOVERS)
    _check_job(draft, args)
    family = FAMILIES[args.get("model_type", str, "STABLE_DIFFUSION_15").value.upper().partition(":")[0]]
    denoiser = put_model(draft, args, family)
    samples = put_concepts(draft, args, _listed(draft, args, "concepts", "concept_file_name", "training_concepts"))
    put_batch(draft, [args.get("batch_size", int, 1)], args.get("gradient_accumulation_steps", int, 1))
    _put_epochs(draft, args)
    epoch_steps = steps_per_epoch(draft, samples)
    put_precision(draft, "train.precision", args.get("train_dtype", str, "FLOAT_16"))
    put_adapters(draft, args, family)
    scale = put_optimizing(draft, args, denoiser, epoch_steps)
    put_text_encoders(draft, args, family, scale)
    put_noise(draft, args, family)
    put_loss(draft, args, family)
    put_samples(draft, _listed(draft, args, "samples", "sample_definition_file_name", "training_samples"))
    put_outputs(draft, args, epoch_steps)
    put_memory_options(draft, args, denoiser)


def _convert_list(draft: Draft, items: list[Any]) -> None:
    file = draft.files[0]
    name = "concepts" if any(isinstance(item, dict) and "path" in item for item in items) else "samples"
    tables = draft.tables(file, name, items, LEFTOVERS)
    if name == "concepts":
        put_concepts(draft, None, tables)
    else:
        put_samples(draft, tables)
    draft.notes.append(f"A file of {name} says nothing of the model or the training, so those have our defaults.")


def _check_job(draft: Draft, args: Table) -> None:
    refuse_unsupported(args, REFUSALS)
    for embedding in draft.sections(args, "additional_embeddings", LEFTOVERS):
        if (is_trained := embedding.get("train", bool, True)).value:
            raise unsupported(embedding, is_trained, Job.TEXTUAL_INVERSION)
        embedding.lose_all("embeddings are not loaded here, so their placeholders stay plain text")
    if args.has("train_unet") or isinstance(args.get("optimizer").value, str):
        raise UsageError(f"{args.file} is from an early OneTrainer. Open it in a newer one, and save it again.")


def _listed(draft: Draft, args: Table, name: str, file_key: str, folder: str) -> list[Table]:
    """The concepts or samples, which an exported config holds and any other names the file of."""
    if args.has(name):
        args.ignore(file_key)
        return draft.sections(args, name, LEFTOVERS)
    file = draft.follow(args.get(file_key, Path, f"{folder}/{name}.json"), is_required=False)
    return draft.tables(file, name, read_document(file)[0], LEFTOVERS) if file else []


def _put_epochs(draft: Draft, args: Table) -> None:
    """In an epoch OneTrainer uses an image at one of the resolutions, and we use it at each."""
    epochs, resolutions = args.get("epochs", int, 100), 1 + len(draft.get("data.extra_resolutions", []))
    draft.put("train.epochs", -(-epochs.value // resolutions), epochs)
    if resolutions > 1:
        draft.notes.append(
            f"An epoch here has each image at all {resolutions} resolutions, so epochs are divided by that."
        )
