"""Telling one model's weights from another's."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from trainer.base import activity
from trainer.base.digests import LENGTH, digest_values
from trainer.base.errors import UsageError
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.rendezvous import Member
from trainer.families.loading.files import ModelFiles, read_json
from trainer.families.loading.joined_shards import JOINED_NAME, JoinedShards
from trainer.storage import explaining

_BLOCK_BYTES = 16 << 20
_SAMPLES, _SAMPLE_BYTES = 1024, 1024


def fingerprint(files: ModelFiles, components: list[str], digest_file: Callable[[Path], str]) -> str:
    """A hash of the components' files, whatever their path and the library version that saved their configs."""
    return _digest_components({name: files.identifying_files(name) for name in components}, digest_file)


def known_fingerprints(files: ModelFiles, components: list[str], digest_file: Callable[[Path], str]) -> Iterator[str]:
    """Every fingerprint under which a cache or a checkpoint may have recorded these weights, `fingerprint` first.

    Release 0.1 hashed an unpacked component's shards one by one, if the component was larger than the host's memory.
    """
    choices = [(files.identifying_files(name), files.fetch(name)) for name in components]
    for choice in product(*choices):
        yield _digest_components(dict(zip(components, choice, strict=True)), digest_file)


def has_fingerprint(files: ModelFiles, components: list[str], recorded: str) -> bool:
    """Whether these are the weights of which a checkpoint recorded this `sampled_fingerprint`."""
    return recorded in known_fingerprints(files, components, cache(_digest_file_samples))


def _digest_components(files_by_component: dict[str, list[Path]], digest_file: Callable[[Path], str]) -> str:
    digests = {
        component: sorted(
            digest_config(read_json(file)) if file.name == "config.json" else digest_file(file) for file in files
        )
        for component, files in files_by_component.items()
    }
    return digest_values(digests)


def sampled_fingerprint(files: ModelFiles, components: list[str]) -> str:
    """A fingerprint that is quick enough for every start of a run."""
    return fingerprint(files, components, _digest_file_samples)


def require_same_weights(files: ModelFiles, components: list[str], control: ControlPlane) -> None:
    """Check that all ranks have the same weights. Every rank calls this."""
    if control.size > 1:
        found = control.all_gather(sampled_fingerprint(files, components), str)
        refuse_other_weights(components, [m for m, own in zip(control.members, found, strict=True) if own != found[0]])


def refuse_other_weights(components: list[str], mismatched: list[Member]) -> None:
    """Ranks with different weights would mix them into one model, or store different entries under one key."""
    if mismatched:
        raise UsageError(
            f"The {' or '.join(components)} at model.path differs between rank 0 and rank {mismatched[0]}. "
            "Give every host the same model."
        )


def digest_config(config: dict[str, Any]) -> str:
    settings = {key: value for key, value in config.items() if key[0] != "_" and key != "transformers_version"}
    return digest_values(settings)


def digest_whole_file(file: Path) -> str:
    digest = hashlib.sha256()
    with activity.phase(f"hashing {file.parent.name}") as phase, explaining("read", file), _open(file) as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            phase.advance()
    return digest.hexdigest()[:LENGTH]


def _digest_file_samples(file: Path) -> str:
    """A hash of one MiB spread over the file, which is enough to tell two fine-tunes apart."""
    with explaining("read", file), _open(file) as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            stream.seek(offset)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:LENGTH]


def _open(file: Path) -> io.BufferedReader:
    raw = JoinedShards(file.parent) if file.name == JOINED_NAME else io.FileIO(file)
    return io.BufferedReader(raw, _SAMPLE_BYTES)
