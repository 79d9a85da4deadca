"""Which files make up each of a model's components: a diffusers pipeline's, unless something replaces them."""

import importlib
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import torch

from trainer.base.errors import UsageError
from trainer.base.text import decode_text, parse_json
from trainer.config.schema import ModelConfig
from trainer.families.loading import scaled_fp8
from trainer.families.loading.headers import Stored, open_header
from trainer.families.loading.joined_shards import JOINED_NAME
from trainer.families.loading.repository import Repository, fetch_file, is_single_file
from trainer.families.loading.single_file import DENOISERS, SingleFile
from trainer.families.loading.unpacking import is_unpacked, unpack
from trainer.families.loading.weights import USE_THE_ORIGINAL, Origin, Weights
from trainer.storage import explaining

log = logging.getLogger(__name__)

INDEXES = INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
OTHER_EXPERT = "transformer_2"
_SCHEDULER = "scheduler_config.json"
_STEM = r"(?:diffusion_pytorch_model|model)[^.]*"
_WEIGHTS = re.compile(
    rf"{_STEM}(?:\.(?P<variant>[^.-]+)[^.]*)?\.safetensors|{_STEM}\.safetensors\.index(?:\.(?P<indexed>[^.]+))?\.json"
)
_SUPPORT = (".json", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class _Folder:
    """The files of one component."""

    repository: Repository
    prefix: str
    preferred_variant: str | None
    only_scheduler: bool | None = None
    """In the flat layout, whether this is the scheduler's share of the one folder, or the model's."""

    @cached_property
    def names(self) -> list[str]:
        below = (name.removeprefix(self.prefix) for name in self.repository.names if name.startswith(self.prefix))
        names = [name for name in below if "/" not in name and name != INDEX]
        return [name for name in names if self.only_scheduler in (None, name == _SCHEDULER)]

    @property
    def variant(self) -> str | None:
        """The variant asked for if there is one, else the plain weights, else what there is."""
        found = {_variant_of(name) for name in self.names if _is_weights(name)}
        return next((choice for choice in (self.preferred_variant, None, "fp16", "bf16") if choice in found), None)

    @property
    def needed(self) -> list[str]:
        """The files that loading reads, by their paths in the repository."""
        weights = [name for name in self.names if _is_weights(name) and _variant_of(name) == self.variant]
        support = [name for name in self.names if name.endswith(_SUPPORT) and ".index." not in name]
        return sorted(self.prefix + name for name in weights + support)

    def read(self, name: str) -> dict[str, Any]:
        if name not in self.names:
            raise UsageError(f"{self.repository.key}: {self.repository.path} has no {self.prefix}{name}.")
        return read_json(*self.repository.fetch([self.prefix + name]))

    def stored_tensors(self) -> dict[str, Stored]:
        """The tensors that the libraries would load: those of the unsharded file, or else of the index's shards."""
        files, key = self.repository.fetch(self.needed), self.repository.key
        shards = [
            file for file in files if re.fullmatch(r"(diffusion_pytorch_)?model(\.[^.]+)?\.safetensors", file.name)
        ]
        if not shards and (index := next((file for file in files if ".index." in file.name), None)):
            listed = set(map(str, dict(read_json(index).get("weight_map") or {}).values()))
            shards = [file for file in files if file.name in listed]
        return {name: stored for file in shards for name, stored in open_header(file, key).tensors.items()}


class ModelFiles:
    def __init__(self, config: ModelConfig, repository: Repository, single_file: SingleFile | None = None) -> None:
        self._config, self._repository, self.single_file = config, repository, single_file
        if not (indexes := [name for name in INDEXES if name in repository.names]):
            raise UsageError(f"{repository.key}: {repository.path} has no {INDEX}, so it is not a diffusers pipeline.")
        self.index, self.is_modular = read_json(*repository.fetch(indexes[:1])), indexes[0] == MODULAR_INDEX
        if self.is_modular:  # its components are taken from its own folders, wherever the index says they came from
            self.index |= {name: self.index[name][-1].get("type_hint") or [None, None] for name in self.slots}
        self.own_classes: dict[str, type] = {}
        """A plug-in's classes, by their names."""
        self._replacements = {
            name: (path, f"model.text_encoders.{name}") for name, path in config.text_encoders.items()
        }
        if config.vae:
            self._replacements["vae"] = config.vae, "model.vae"
        self._replacement, self._weights = cache(self._open_replacement), cache(self._open_weights)

    def add(self, component: str, class_name: str, path: str, key: str) -> None:
        """Take a component that the pipeline lacks from a folder or hub id, which the config's `key` names."""
        self.index[component], self._replacements[component] = ["diffusers", class_name], (path, key)

    @property
    def pipeline_path(self) -> str:
        """The hub id or folder of the pipeline, which for a single file is its base."""
        return self._repository.path

    @property
    def commit(self) -> str | None:
        """The commit of a `model.path` that is a hub id, as a value for `model.revision`."""
        return None if self.single_file else self._repository.commit

    @property
    def components(self) -> list[str]:
        return [name for name in self.slots if self.index[name][0]]

    @property
    def slots(self) -> list[str]:
        """The names of all the pipeline's components, including optional ones that are absent."""
        lists = {name: spec for name, spec in self.index.items() if isinstance(spec, list) and name[0] != "_"}
        return [name for name, spec in lists.items() if spec and isinstance(spec[0], str | None)]  # others are settings

    def stored_name(self, component: str) -> str:
        """A component's name in the stock pipeline. Everywhere else, `transformer` is the expert that is trained."""
        swapped = {"transformer": OTHER_EXPERT, OTHER_EXPERT: "transformer"}
        is_low = self._config.expert == "low" and self.index.get("boundary_ratio")
        return swapped.get(component, component) if is_low else component

    def class_of(self, component: str) -> Any:
        library, class_name = self.index[component]
        if class_name in self.own_classes:
            return self.own_classes[class_name]
        if library not in ("diffusers", "transformers"):
            raise UsageError(
                f"model.path: its {component} comes from `{library}`, and a model's own code is never run."
            )
        if class_name == "Qwen2VLProcessor":
            from trainer.families.loading.processor import StillsProcessor  # whose import takes a second

            return StillsProcessor
        if class_name.startswith("CLIPImageProcessor"):
            class_name = "CLIPImageProcessorPil"  # so that a cache entry does not depend on what is installed
        if component == "tokenizer" and class_name.endswith("Processor"):
            class_name = "AutoTokenizer"  # a processor adds only images, and would need torchvision for them
        return getattr(importlib.import_module(library), class_name)

    def has_config(self, component: str) -> bool:
        with suppress(UsageError):  # a replacement need not be on a machine that only trains
            return "config.json" in self._folder(component).names
        return False

    def provides(self, component: str) -> bool:
        """Whether a component has enough files to load: a model needs weights besides its config."""
        if "tokenizer" in component or component.startswith(
            ("processor", "image_processor", "scheduler", "feature_extractor")
        ):
            return bool(self._folder(component).needed)
        with suppress(UsageError):
            has_weights = self._packed_in(component) or any(map(_is_weights, self._folder(component).names))
            return self.has_config(component) and bool(has_weights)
        return False

    def is_on_disk(self, component: str) -> bool:
        """Whether `fetch` has nothing to download or unpack."""
        if not self._is_downloaded(component):
            return False
        return not (weights := self._to_unpack(component)) or is_unpacked(weights)

    def config(self, component: str) -> dict[str, Any]:
        if component == "scheduler":
            declared = self.single_file.scheduler_settings if self.single_file else {}
            return self._folder(component).read(_SCHEDULER) | declared
        config = self._folder(component).read("config.json")
        if _quantisation_of(config) in scaled_fp8.METHODS:  # the weights are widened
            del config["quantization_config"]
        return config

    def stored_dtype(self, component: str) -> torch.dtype:
        """The dtype of most of the weights in the files that `fetch` gives."""
        self.fetch(component)
        return self._weights(component).dtype

    def variant(self, component: str) -> str | None:
        return None if self._to_unpack(component) else self._folder(component).variant

    def fetch(self, component: str) -> list[Path]:
        """The files that loading `component` reads."""
        if not self._packed_in(component) and not self.provides(component):
            repository = self._folder(component).repository
            key = "model.vae" if component == "vae" else f"model.text_encoders.{component}"
            is_replaceable = component.startswith(("vae", "text_encoder")) and component not in self._replacements
            raise UsageError(
                f"{repository.key}: {repository.path} lacks its {self.stored_name(component)} "
                "(weights must be .safetensors)." + f" Set {key} to a file of it." * is_replaceable
            )
        if _has_weights(component):
            self._weights(component).check()
        if weights := self._to_unpack(component):
            return unpack(weights)
        return self._folder(component).repository.fetch(self._folder(component).needed)

    def identifying_files(self, component: str) -> list[Path]:
        """The files whose hashes make its fingerprint: those of `fetch`, with a plain single file's shards joined."""
        files = self.fetch(component)
        weights = self._to_unpack(component)
        if weights and not weights.is_quantised and any(".index." in file.name for file in files):
            return [files[0].with_name("config.json"), files[0].with_name(JOINED_NAME)]
        return files

    def check(self, components: list[str], *, download: bool = False) -> None:
        """Refuse what the configs and headers show to be unusable, and name the tensors that will be left out."""
        for component in filter(_has_weights, components):
            if self._packed_in(component):
                self._weights(component).check()
            elif any(name.endswith(".safetensors") for name in self._folder(component).needed):
                self._refuse_quantised_config(component)
                if self._is_downloaded(component) or (download and component in DENOISERS):
                    self._weights(component).check()
                else:
                    log.info("The %s is not downloaded yet. Its weights are checked when it is.", component)

    def _is_downloaded(self, component: str) -> bool:
        if not self.provides(component):
            return False
        folder = self._folder(component)
        return bool(self._packed_in(component)) or folder.repository.is_downloaded(folder.needed)

    def _to_unpack(self, component: str) -> Weights | None:
        return weights if _has_weights(component) and (weights := self._weights(component)).needs_unpacking else None

    def _open_weights(self, component: str) -> Weights:
        class_name, own = self.index[component][1], self.single_file
        if own:
            own.report_rest({name: self.index[name][1] for name in self.components})
            if component in self._replacements and own.tensors_of(component, class_name):
                log.info("%s replaces the %s in %s", self._replacements[component][1], component, own.path)
        if file := self._packed_in(component):
            if not (tensors := file.tensors_of(component, class_name)):
                raise UsageError(f"{file.key}: {file.path} holds no {component}.")
            file.report_rest({component: class_name})
            origin = Origin(file.key, str(file.path), component, is_folder=False)
        else:
            self._refuse_quantised_config(component)
            folder = self._folder(component)
            origin = Origin(folder.repository.key, folder.repository.path, self.stored_name(component), is_folder=True)
            tensors = folder.stored_tensors()
        return Weights(
            origin, tensors, self.class_of(component), self.config(component), sees="processor" in self.index
        )

    def _refuse_quantised_config(self, component: str) -> None:
        if method := _quantisation_of(self.config(component)):
            repository = self._folder(component).repository
            raise UsageError(
                f"{repository.key}: {repository.path} is saved with {method}, and its {component} is quantised. "
                + USE_THE_ORIGINAL
            )

    def _packed_in(self, component: str) -> SingleFile | None:
        if component in self._replacements:
            replacement = self._replacement(component)
            return replacement if isinstance(replacement, SingleFile) else None
        file = self.single_file
        return file if file and file.tensors_of(component, self.index[component][1]) else None

    def _folder(self, component: str) -> _Folder:
        if component in self._replacements and not is_single_file(self._replacements[component][0]):
            return cast(_Folder, self._replacement(component))
        is_flat = not any("/" in name and name.partition("/")[0] in self.index for name in self._repository.names)
        if is_flat and "config.json" in self._repository.names:  # diffusers' first layout: one model, no subfolders
            return _Folder(self._repository, "", self._config.variant, only_scheduler=component == "scheduler")
        return _Folder(self._repository, f"{self.stored_name(component)}/", self._config.variant)

    def _open_replacement(self, component: str) -> SingleFile | _Folder:
        path, key = self._replacements[component]
        if is_single_file(path):
            return SingleFile(fetch_file(path, key), key, alone=component)
        repository = Repository(path, key, first="*config.json")
        folder = _Folder(repository, f"{component}/" if INDEX in repository.names else "", self._config.variant)
        new, own = folder.read("config.json"), _Folder(self._repository, f"{component}/", None)
        if "config.json" in own.names:
            _check_replacement(f"{key}: {repository.path}", new, own.read("config.json"))
        return folder


def _check_replacement(where: str, new: dict[str, Any], old: dict[str, Any]) -> None:
    old, new = ({"scaling_factor": 0.18215} | config for config in (old, new))  # SD 1.5's are older than that key
    of_vaes = ("_class_name", "latent_channels", "z_dim", "scaling_factor", "shift_factor")
    for key in (*of_vaes, "model_type", "hidden_size", "d_model"):
        if key in old and key in new and new[key] != old[key]:
            raise UsageError(
                f"{where} has {key} {new[key]}, and the model's own has {old[key]}. "
                "It belongs to another family, and its output means nothing to this one."
            )


def _has_weights(component: str) -> bool:
    return component.startswith((*DENOISERS, "controlnet", "vae", "text_", "image_encoder"))


def _quantisation_of(config: dict[str, Any]) -> str | None:
    return (config.get("quantization_config") or {}).get("quant_method")


def _is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def _variant_of(name: str) -> str | None:
    match = _WEIGHTS.fullmatch(name)
    return match["variant"] or match["indexed"] if match else None


def read_json(file: Path) -> dict[str, Any]:
    try:
        with explaining("read", file):
            return dict(parse_json(decode_text(file.read_bytes())))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Download or copy it again.") from None
