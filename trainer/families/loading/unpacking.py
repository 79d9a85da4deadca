"""Writing a component in diffusers' layout, once on each host. After that it is mapped and hashed like any other."""

import json
import logging
import math
import shutil
from pathlib import Path

import diffusers
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.base import activity
from trainer.base.digests import digest_values
from trainer.base.errors import UsageError
from trainer.families.loading.host_lock import assets_folder, host_lock
from trainer.families.loading.weights import Weights
from trainer.storage import LocalLocation, StorageError

log = logging.getLogger(__name__)

_SHARD_BYTES = 2_000_000_000


def is_unpacked(weights: Weights) -> bool:
    return _folder_for(weights).exists()


def unpack(weights: Weights) -> list[Path]:
    folder = _folder_for(weights)
    if not folder.exists():
        with activity.phase(f"unpacking {weights.origin.component}"), host_lock(str(folder.path)):
            if not folder.exists():
                _fill(folder, weights)
    return sorted(folder.path.iterdir())


def _folder_for(weights: Weights) -> LocalLocation:
    """`unpacked/<the files' place>/<their version>/<the component>`"""
    files = [LocalLocation(file.resolve()) for file in sorted({stored.file for stored in weights.tensors.values()})]
    version = digest_values(*((info := file.info()) and info.stamp for file in files))
    component = f"{weights.origin.component}-{digest_values(weights.model_class.__name__, weights.config)}"
    return LocalLocation(assets_folder() / "unpacked" / digest_values(files[0].address) / version / component)


def _fill(folder: LocalLocation, weights: Weights) -> None:
    version = folder.path.parent
    for earlier in set(version.parent.glob("*")) - {version}:  # what an earlier file of this name held
        shutil.rmtree(earlier, ignore_errors=True)
    log.info("Unpacking the %s of %s into %s", weights.origin.component, weights.origin.path, folder)
    try:
        with folder.staged() as draft:
            _write(weights, draft.path)
    except (SafetensorError, StorageError) as error:
        raise UsageError(f"{error} Set HF_ASSETS_CACHE to a writable folder with enough disk space.") from None


def _write(weights: Weights, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(weights.config))
    stem = "diffusion_pytorch_model" if issubclass(weights.model_class, diffusers.ModelMixin) else "model"
    is_sharded = weights.is_quantised or weights.unpacked_bytes > _SHARD_BYTES
    files: dict[str, str] = {}
    for number, shard in enumerate(weights.shards(_SHARD_BYTES if is_sharded else math.inf), 1):
        file = f"{stem}-{number:05}.safetensors" if is_sharded else f"{stem}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    if is_sharded:
        index = {"metadata": {"total_size": weights.unpacked_bytes}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, sort_keys=True))
