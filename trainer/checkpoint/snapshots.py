"""Exported weights in a run's folder: what they say about themselves, and which snapshots belong to the run."""

import json
import logging
from contextlib import suppress

from trainer.base.text import name_some
from trainer.checkpoint.format import MARKER, CheckpointMarker, DamagedCheckpoint
from trainer.checkpoint.output import Output
from trainer.methods.lora.files import DIFFUSERS_FILE
from trainer.status import read_status
from trainer.storage import LocalLocation, Location, is_url, local_path, without_secrets
from trainer.storage.json_files import read_lines
from trainer.storage.safetensors_header import read_header

log = logging.getLogger(__name__)

_STARTS_LOG = "starts.jsonl"
_CLOCK_SKEW_SECONDS = 60  # between the host that trains, and the file server or store that dates the files


def public_name(path: str) -> str:
    """A model's name. Files get shared, so a local model is named without its folders."""
    model = LocalLocation(local_path(path))
    is_local = model.exists() or (not is_url(path) and path.startswith(("/", "~", ".")))
    return model.path.resolve().name if is_local else without_secrets(path)


def exported_metadata(file: Location | bytes) -> dict[str, str]:
    """The metadata of a safetensors file that SteadyTune exported. For any other file it is empty."""
    with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        metadata = json.loads(read_header(file))["__metadata__"]
        if {"base_model", "modelspec.implementation"} <= metadata.keys():
            return {key: str(value) for key, value in metadata.items()}
    return {}


def exported_step(export: Location) -> int | None:
    """The step whose weights, at strength 1, an exported file or folder holds. None for anything else."""
    below = (export / file.path for file in export.files() if file.path.endswith(".safetensors"))
    for file in [export] if export.info() else below:
        metadata = exported_metadata(file)
        if metadata.get("steps", "").isdecimal() and "strength" not in metadata:
            return int(metadata["steps"])
    return None


def newest_marker(output: Output) -> CheckpointMarker | None:
    """What the run's checkpoints say about it. A snapshot has no such record of its own."""
    for step in reversed(output.checkpoints.steps()):
        with suppress(DamagedCheckpoint):
            return output.checkpoints.open(step).marker
    return None


def own_snapshot_steps(output: Output, newest: CheckpointMarker | None) -> list[int]:
    """The steps of the run's snapshots, without those that another run has left in its folder."""
    steps = output.snapshot_steps()
    if newest is None:
        return steps
    status = read_status(output.root)
    last_step = max(newest.provenance.config["train"]["steps"], (status.steps or 0) if status else 0)
    began = _when_begun(output, newest)

    def is_own(step: int) -> bool:
        file = output.snapshot(step) / DIFFUSERS_FILE
        info = file.info()
        if not (info and newest.provenance.adapters):
            return False
        return step <= last_step and info.modified >= began and exported_step(file) == step

    own = list(filter(is_own, steps))
    if others := [f"step-{step}" for step in steps if step not in own]:
        log.info("Leaving out %s in %s, which this run did not write.", name_some(others), output.export)
    return own


def _when_begun(output: Output, newest: CheckpointMarker) -> float:
    """A time that all the run's files are later than. It is 0 if a copy has made their times useless."""
    beginnings = [start["time"] for start in read_lines(output.root / _STARTS_LOG, {}) if start["step"] == 0]
    checkpoint = (output.checkpoints.at(newest.step) / MARKER).info()
    if not (beginnings and checkpoint):
        return 0
    began: float = beginnings[-1] - _CLOCK_SKEW_SECONDS
    return began if began <= checkpoint.modified else 0
