"""Everything that differs between model families."""

import logging
from collections.abc import Iterator

from trainer.base.entry_points import plugin_names
from trainer.base.errors import UsageError
from trainer.config.schema import Config, ModelConfig
from trainer.families.base import Family
from trainer.families.clip_settings import settle_clips
from trainer.families.loading.files import INDEX, ModelFiles
from trainer.families.loading.repository import Repository, fetch_file, is_single_file
from trainer.families.loading.single_file import ZERO_REFERENCE_TIMESTEP, Signature, SingleFile
from trainer.families.models.controlnets import CONTROLNETS
from trainer.families.models.ddpm import DDPM
from trainer.families.models.flux1 import Flux1, Kontext
from trainer.families.models.flux2 import Flux2, Flux2Klein
from trainer.families.models.qwen_image import QwenImage
from trainer.families.models.qwen_image_edit import QwenImageEdit, QwenImageEditPlus
from trainer.families.models.sd import SD
from trainer.families.models.sd3 import SD3
from trainer.families.models.sdxl import SDXL
from trainer.families.models.wan import Wan, WanImageToVideo, expert_in_name
from trainer.families.models.z_image import ZImage
from trainer.families.plugged import load_family

__all__ = ["FAMILIES", "Family", "check_model", "likely_expert", "open_family", "settle_clips", "stored_networks"]

log = logging.getLogger(__name__)

# An editing model comes before its base, whose signature its single files match too.
FAMILIES: tuple[type[Family], ...] = (
    *(DDPM, Kontext, Flux1, Flux2, Flux2Klein),
    *(QwenImageEditPlus, QwenImageEdit, QwenImage, SD, SD3, SDXL, WanImageToVideo, Wan, ZImage),
)


def open_family(config: Config) -> Family:
    """Detect the family. Loads no weights."""
    files = _open_files(config.model)
    if config.model.image_to_video:
        _choose_image_to_video(files)
    kind = _choose_family(config.model, files.index.get("_class_name"))
    if config.method == "controlnet" and kind not in CONTROLNETS:
        names = ", ".join(kind.name for kind in CONTROLNETS)
        raise UsageError(f"method controlnet is for {names}, and this model is {kind.name}.")
    family = (CONTROLNETS[kind] if config.method == "controlnet" else kind)(files, config)
    family.check_config()
    _check_text_encoder_names(family, config.model)
    _check_context_degree(family, config.distributed.context_parallel)
    return family


def check_model(family: Family, config: Config, *, encodes: bool, download: bool = False) -> None:
    """Refuse what the model's configs and headers show to be unusable. `download` fetches the denoiser for that."""
    family.noise_process(config.timesteps)
    if not config.cache.captions and family.text and "references" in family.text.fields:
        raise UsageError(f"cache.captions cannot be off: {family.name} encodes each caption with its references.")
    encoders = {name for kind in family.inputs for name in kind.encoders} if encodes else ()
    family.files.check([*sorted(encoders), *stored_networks(family)], download=download)
    if (
        download and config.sample.every and family.other_expert
    ):  # or the run would find it missing at its first samples
        family.files.fetch(family.other_expert)


def likely_expert(config: ModelConfig) -> str | None:
    """A value for `model.expert`: that in a single file's name, or else the one that learns subjects and styles."""
    files = _open_files(config)
    return (expert_in_name(files) or "low") if files.index.get("boundary_ratio") else None


def stored_networks(family: Family) -> list[str]:
    """The networks that have files. A new ControlNet has none."""
    return [name for name in family.networks if name in family.files.index]


def _choose_family(config: ModelConfig, pipeline_class: object) -> type[Family]:
    if name := config.family:
        kind = next((kind for kind in FAMILIES if kind.name == name), None) or load_family(name)
        if pipeline_class not in kind.pipeline_classes:
            wanted = " or ".join(kind.pipeline_classes)
            raise UsageError(
                f"model.family is {name}, which is for a {wanted}, but {config.path} is a {pipeline_class}."
            )
        return kind
    # Plug-ins are imported only if need be, and never displace a family of ours unasked.
    kinds = [kind for kind in FAMILIES if pipeline_class in kind.pipeline_classes][:1]
    kinds = kinds or [kind for kind in _plugged_families() if pipeline_class in kind.pipeline_classes]
    if len(kinds) > 1:
        raise UsageError(
            f"Several plug-ins take a {pipeline_class}. Set model.family to {' or '.join(k.name for k in kinds)}."
        )
    if not kinds:
        raise UsageError(f"model.path: {config.path} is a {pipeline_class}. {_supported()}")
    return kinds[0]


def _plugged_families() -> Iterator[type[Family]]:
    for name in plugin_names("families"):
        try:
            yield load_family(name)
        except UsageError as error:
            log.warning("%s", error)


def _supported() -> str:
    names = [*(f"{kind.name} ({kind.pipeline_classes[0]})" for kind in FAMILIES), *plugin_names("families")]
    return f"The supported families are {', '.join(names)}. A plug-in can add another."


def _choose_image_to_video(files: ModelFiles) -> None:
    """The 5B model is published under the text-to-video pipeline, and the other takes the same components."""
    (wanted,) = WanImageToVideo.pipeline_classes
    if files.index.get("_class_name") != wanted and not files.index.get("expand_timesteps"):
        raise UsageError("model.image_to_video is for Wan 2.2's 5B model. For the others, choose an I2V model.path.")
    files.index["_class_name"] = wanted


def _check_context_degree(family: Family, degree: int) -> None:
    if degree in (degrees := family.context_degrees):
        return
    problem = f"distributed.context_parallel is {degree}, but"
    if degrees == [1]:
        what = "a ControlNet" if len(family.networks) > 1 else family.name
        raise UsageError(f"{problem} {what} cannot be split. It is for Wan, FLUX.1, FLUX.2 and Qwen-Image.")
    choices = ", ".join(map(str, degrees))
    raise UsageError(f"{problem} it must divide this model's {degrees[-1]} attention heads. Choose from {choices}.")


def _check_text_encoder_names(family: Family, config: ModelConfig) -> None:
    own = family.components.text_encoders
    if unknown := sorted(config.text_encoders.keys() - own):
        listed = ", ".join(f"{name} ({family.files.index[name][1]})" for name in own) or "no text encoder"
        raise UsageError(f"model.text_encoders.{unknown[0]} would do nothing: this {family.name} model has {listed}.")


def _open_files(config: ModelConfig) -> ModelFiles:
    if not is_single_file(config.path):
        if config.base:
            raise UsageError(f"model.base completes a single file, but model.path ({config.path}) is not one.")
        return ModelFiles(config, Repository(config.path, "model.path", config.revision, first=f"*{INDEX}"))
    file = SingleFile(fetch_file(config.path, "model.path", config.revision), "model.path")
    files = ModelFiles(config, Repository(config.base or detect_base(file), "model.base", first=f"*{INDEX}"), file)
    if config.base:
        _check_base_edits(file, files, config)
    return files


def _check_base_edits(file: SingleFile, files: ModelFiles, config: ModelConfig) -> None:
    """No weight tells an editing model from its base, so the wrong `model.base` would train it as that in silence."""
    kind, signature = next(_matches(file), (None, None))
    if not (kind and signature and signature.named):
        return
    is_marked = file.matches(signature._replace(named=ZERO_REFERENCE_TIMESTEP))
    message = f"model.path: {file.path} seems to be a model like {signature.base}, but model.base is not."
    if is_marked and not files.config("transformer").get("zero_cond_t"):
        raise UsageError(f"{message} Unset model.base, or name that model.")
    if files.index.get("_class_name") not in kind.pipeline_classes and not config.family:
        raise UsageError(f"{message} Unset model.base. If the file's name misleads, set model.family to the base's.")


def _matches(file: SingleFile) -> Iterator[tuple[type[Family], Signature]]:
    return (
        (kind, signature) for kind in FAMILIES for signature in kind.single_file.signatures if file.matches(signature)
    )


def detect_base(file: SingleFile) -> str:
    """The pipeline that has the configs, the tokenizers and whatever else the file lacks."""
    remedy = "Set model.base to the hub id or folder of the pipeline that it was made from."
    for kind, signature in _matches(file):
        file.check_variant(signature)
        if signature.base is None:
            raise UsageError(f"model.path: {file.path} is of the family {kind.name}, but not clear which. {remedy}")
        log.info("%s is taken for a model like %s (model.base)", file.path, signature.base)
        return signature.base
    raise UsageError(f"model.path: {file.path} is not a model that is known here. {remedy} {_supported()}")
