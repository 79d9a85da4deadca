"""Converting what jobs on pairs of images have in common: the references of editing models, and ControlNets."""

import re
from collections.abc import Sequence
from typing import Any

from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.refusals import Job, unsupported

# The numbers of references that a model takes.
NONE, ONE, SEVERAL, OPTIONAL = range(1), range(1, 2), range(1, 11), range(11)

NO_REFERENCE = "this model's samples need a reference, so add the prompt to sample.pairs with one"
_SINGLE_FILE = re.compile(r"\.(safetensors|sft|gguf|ckpt|pth?|bin)(\?.*)?$", re.IGNORECASE)


def put_references(draft: Draft, source: dict[str, Any], entries: Sequence[str], table: Table, *keys: Key) -> None:
    """Give a source its references, or refuse them if the model does not take so many."""
    if len(entries) > (most := draft.reference_counts[-1]):
        raise unsupported(table, keys[-1], Job.SURPLUS_REFERENCES if most else Job.UNUSED_REFERENCES)
    draft.put_in_source(source, "references", list(entries) or None, *keys)


def put_controlnet(draft: Draft, start: Key, *keys: Key) -> None:
    """Train a ControlNet, which goes on from the one that `start` names, if any."""
    draft.put("method", "controlnet", *keys)
    draft.reference_counts = ONE
    if _SINGLE_FILE.search(start.value or ""):
        draft.put("controlnet.init_from", BLANK)
        start.lose("a ControlNet goes on from a hub id or a diffusers folder here, not from a single file")
    else:
        draft.copy("controlnet.init_from", start)


def note_reference_size(draft: Draft, theirs: str) -> None:
    """Say how the other trainer sizes an editing model's references, if the job has any."""
    has_references = draft.needs_references or any("references" in source for source in draft.sources)
    if has_references and draft.get("method") != "controlnet":
        draft.notes.append(
            f"{draft.trainer} {theirs}. Here references are sized as in the model's pipeline, for about 1024 x 1024 "
            "pixels. model.reference_resolution lowers that, which saves time and memory."
        )
