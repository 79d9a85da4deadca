"""Whether a run's checkpoints and export will fit, before it spends an hour to find out."""

import logging
import tempfile
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.base.text import size
from trainer.checkpoint.output import Output
from trainer.config import Config
from trainer.families.base import Family
from trainer.families.inputs import DTYPES
from trainer.memory.estimate import state_bytes_per_weight
from trainer.methods.lora.adapters import choose_adapters
from trainer.model.meta_model import build_meta_model, count_weights
from trainer.storage import LocalLocation

log = logging.getLogger(__name__)


def check_disk_space(config: Config, family: Family, output: Output, share: float = 1) -> None:
    """`share` is this host's part of a checkpoint that goes to a store."""
    # The layers of lora.init_from are not known yet, so the default targets stand in.
    networks = build_meta_model(config, family, choose_adapters(config, family, initial={}))
    weights, trained = count_weights(networks.denoiser), count_weights(networks, trained_only=True)
    checkpoint = trained * (4 + state_bytes_per_weight(config))
    full_copies = (config.method == "full" or config.export.merged) + config.export.single_file
    trained_copies = {"lora": 2, "controlnet": 1}.get(config.method, 0)
    export = (trained * trained_copies + weights * full_copies) * DTYPES[config.export.dtype].itemsize
    if full_copies:
        copied = [name for name in family.files.components if name != family.denoiser and family.files.is_on_disk(name)]
        export += full_copies * sum(file.stat().st_size for name in copied for file in family.files.fetch(name))
    if isinstance(output.root, LocalLocation):
        disk, remedy = output.root, "Free some space, or choose another output_dir."
        held = sum(file.size for file in output.checkpoints.folder.files())
        # Besides those that are kept: the one that is being written, one saved by the clock, and the best.
        at_once = config.checkpoint.keep + 1 + bool(config.checkpoint.every_minutes) + config.validates
        exports = 2 * export if config.validates else export  # the best step is exported beside the last
        at_most = at_once * checkpoint + exports - held
    else:  # each checkpoint passes through this folder on its way to the store
        disk, remedy = LocalLocation(Path(tempfile.gettempdir())), "Free some space, or set TMPDIR."
        at_most = checkpoint = int(checkpoint * share)
    if (free := disk.free_bytes()) < checkpoint:
        raise UsageError(f"{disk} has {size(free)} free, and a checkpoint takes {size(checkpoint)}. {remedy}")
    if free < at_most:
        log.warning(
            "%s has %s free, and the run may need %s. If the disk fills, the run waits at its next save. "
            "Free some space, or lower checkpoint.keep.",
            disk,
            size(free),
            size(at_most),
        )
