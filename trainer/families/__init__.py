"""Everything that differs between model families."""

import logging

from trainer.config.schema import Config, ModelConfig
from trainer.errors import UsageError
from trainer.families.base import Family
from trainer.families.ddpm import DDPM
from trainer.families.flux1 import Flux1
from trainer.families.flux2 import Flux2, Flux2Klein
from trainer.families.loading.files import INDEX, ModelFiles
from trainer.families.loading.repository import Repository, fetch_file, is_single_file
from trainer.families.loading.single_file import SingleFile
from trainer.families.qwen_image import QwenImage
from trainer.families.sd import SD
from trainer.families.sd3 import SD3
from trainer.families.sdxl import SDXL
from trainer.families.z_image import ZImage

__all__ = ["FAMILIES", "Family", "check_model", "open_family"]

log = logging.getLogger(__name__)

FAMILIES: tuple[type[Family], ...] = (DDPM, Flux1, Flux2, Flux2Klein, QwenImage, SD, SD3, SDXL, ZImage)

_NAMES = ", ".join(f"{kind.name} ({kind.pipeline_classes[0]})" for kind in FAMILIES)
_SUPPORTED = f"The supported families are {_NAMES}."


def open_family(config: ModelConfig) -> Family:
    """Detect the family. Loads no weights."""
    files = _open_files(config)
    pipeline_class = files.index.get("_class_name")
    for kind in FAMILIES:
        if pipeline_class in kind.pipeline_classes:
            family = kind(files, config)
            family.check_config()
            _check_text_encoder_names(family, config)
            return family
    raise UsageError(f"model.path: {config.path} is a {pipeline_class}. {_SUPPORTED}")


def check_model(family: Family, config: Config, *, encodes: bool, download: bool = False) -> None:
    """Refuse what the model's configs and headers show to be unusable. `download` fetches the denoiser for that."""
    family.objective(config.timesteps)
    encoders = {name for kind in family.inputs for name in kind.encoders} if encodes else ()
    family.files.check([*sorted(encoders), family.denoiser], download=download)


def _check_text_encoder_names(family: Family, config: ModelConfig) -> None:
    own = family.components.text_encoders
    if unknown := sorted(config.text_encoders.keys() - own):
        listed = ", ".join(f"{name} ({family.files.index[name][1]})" for name in own) or "no text encoder"
        raise UsageError(f"model.text_encoders.{unknown[0]} would do nothing: this {family.name} model has {listed}.")


def _open_files(config: ModelConfig) -> ModelFiles:
    if not is_single_file(config.path):
        if config.base:
            raise UsageError(f"model.base completes a single file, but model.path ({config.path}) is not one.")
        return ModelFiles(config, Repository(config.path, "model.path", config.revision, first=INDEX))
    file = SingleFile(fetch_file(config.path, "model.path", config.revision), "model.path")
    return ModelFiles(config, Repository(config.base or detect_base(file), "model.base", first=INDEX), file)


def detect_base(file: SingleFile) -> str:
    """The pipeline that has the configs, the tokenizers and whatever else the file lacks."""
    remedy = "Set model.base to the hub id or folder of the pipeline that it was made from."
    for kind in FAMILIES:
        for signature in filter(file.matches, kind.single_file.signatures):
            file.check_variant(signature)
            if signature.base is None:
                raise UsageError(f"model.path: {file.path} is of the family {kind.name}, but not clear which. {remedy}")
            log.info("%s is taken for a model like %s (model.base)", file.path, signature.base)
            return signature.base
    raise UsageError(f"model.path: {file.path} is not a model that is known here. {remedy} {_SUPPORTED}")
