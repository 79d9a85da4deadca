"""Refusing what cannot fit the GPU, before any weights are downloaded or anything is encoded."""

import logging

from trainer.base import activity
from trainer.base.devices import USABLE_SHARE, free_bytes, is_accelerator
from trainer.base.errors import UsageError
from trainer.base.text import size
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import Sizes, sizes_of_references
from trainer.memory.advice import advise
from trainer.memory.autoencoder import encoding_bytes
from trainer.memory.estimate import estimate_footprint
from trainer.memory.remedies import smaller_samples
from trainer.memory.tracing import trace_for_gpu
from trainer.parallel.mesh import Mesh

log = logging.getLogger(__name__)

_ACCURACY = 0.15
"""The estimate's error. Within it, a run gets a warning and its trial on the largest bucket decides."""
SMALLER_ENCODING = "--set cache.vae_tile=512, or --set cache.vae_dtype=bf16"
SMALLER_SAMPLES = "a smaller sample.height and sample.width, or sample.every=null and `steadytune sample` afterwards"


def least_free_bytes(control: ControlPlane) -> int:
    """The free memory of the fullest device. Every rank calls this."""
    return min(control.all_gather(free_bytes(control.device, control.ranks_on_this_host), int))


def check_encoding_fits(config: Config, family: Family, control: ControlPlane) -> None:
    """Every rank calls this. Text encoders always fit, since they are offloaded if they have to be."""
    if is_accelerator(control.device):
        free, sizes = least_free_bytes(control), _largest_bucket(config, family)
        needed = control.on_rank0(lambda: encoding_bytes(config, family, sizes), int)
        remedy = f"Add {SMALLER_ENCODING}. If the cache is complete already, add --phase train."
        control.on_rank0(lambda: _judge("Encoding one image", needed, free, remedy))


def check_training_fits(config: Config, family: Family, control: ControlPlane, mesh: Mesh) -> None:
    """Every rank calls this. Without the VAE's config, as on a host that only trains, it is left to the trial."""
    free = least_free_bytes(control)
    with activity.phase("estimating the memory"):
        control.on_rank0(lambda: _check_training(config, family, control.ranks_by_node, mesh, free))


def _check_training(config: Config, family: Family, ranks_by_node: list[int], mesh: Mesh, free: int) -> None:
    if not all(map(family.files.has_config, family.latent.encoders)):
        return
    trace, budget = trace_for_gpu(config, family, _largest_bucket(config, family)), USABLE_SHARE * free
    footprint = estimate_footprint(trace, config, mesh, budget)
    if footprint.run_bytes <= budget:
        return
    images = config.train.global_batch_size or config.train.batch_size * mesh.dp_size
    advice = advise(config, ranks_by_node, images, budget, trace)
    flags = f"With {' '.join(advice.flags)} it needs about {size(advice.peak_bytes)}." if advice else ""
    avoidable = {"cache.captions=true": trace.text_encoder_bytes, "sample.every=null": trace.decoding_bytes}
    last_resorts = ", or ".join([*filter(avoidable.get, avoidable), *smaller_samples(config), "larger GPUs"])
    no_flags = f"No strategy, quantisation or offloading makes it fit. Try {last_resorts}."
    _judge("A training step", footprint.peak_bytes, free, flags or no_flags)
    if footprint.sampling_bytes > footprint.peak_bytes:
        remedy = f"Use {SMALLER_SAMPLES}. {flags}".rstrip()
        _judge("Generating samples during the run", footprint.sampling_bytes, free, remedy)


def _judge(what: str, needed: int, free: int, remedy: str) -> None:
    message = f"{what} needs about {size(needed)} on each GPU, and {size(free)} are free"
    if needed > (1 + _ACCURACY) * free:
        raise UsageError(f"{message}. {remedy}")
    if needed > USABLE_SHARE * free:
        log.warning("%s, so it may run out of memory. %s", message, remedy)


def _largest_bucket(config: Config, family: Family) -> Sizes:
    """No bucket has more pixels than this square, and every image is scaled to about as many."""
    side = max([config.data.resolution or family.latent.native_resolution, *config.data.extra_resolutions])
    image = (side - side % family.latent.side_multiple,) * 2
    if family.clips:
        return {"image": image, "frames": (max(config.data.frames or family.clips.lengths),)}
    if not (reference := family.reference):
        return {"image": image}
    references = max([reference.counts[0], *(len(source.references) for source in config.data.sources)])
    return {"image": image} | sizes_of_references([reference.largest_size(image)] * references)
