"""Which files make up each of a model's components: a diffusers pipeline's, unless something replaces them."""

import importlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import UsageError
from trainer.families.loading.repository import Repository, fetch_file, is_single_file
from trainer.families.loading.single_file import SingleFile
from trainer.storage import explaining
from trainer.text import decode_text, parse_json

INDEX = "model_index.json"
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


class ModelFiles:
    def __init__(self, config: ModelConfig, repository: Repository, single_file: SingleFile | None = None) -> None:
        self._config, self._repository, self._single_file = config, repository, single_file
        if INDEX not in repository.names:
            raise UsageError(f"{repository.key}: {repository.path} has no {INDEX}, so it is not a diffusers pipeline.")
        self.index = read_json(*repository.fetch([INDEX]))

    @property
    def components(self) -> list[str]:
        return [name for name in self.slots if self.index[name][0]]

    @property
    def slots(self) -> list[str]:
        """The names of all the pipeline's components, including optional ones that are absent."""
        return [name for name, spec in self.index.items() if isinstance(spec, list) and name[0] != "_"]

    def class_of(self, component: str) -> Any:
        library, class_name = self.index[component]
        if library not in ("diffusers", "transformers"):
            raise UsageError(
                f"model.path: its {component} comes from `{library}`, and a model's own code is never run."
            )
        if component == "tokenizer" and class_name.endswith("Processor"):
            class_name = "AutoTokenizer"  # a processor adds only images, and would need torchvision for them
        return getattr(importlib.import_module(library), class_name)

    def has_config(self, component: str) -> bool:
        with suppress(UsageError):  # model.vae need not be on a machine that only trains
            return "config.json" in self._folder(component).names
        return False

    def provides(self, component: str) -> bool:
        """Whether a component has enough files to load: a model needs weights besides its config."""
        if component.startswith(("tokenizer", "scheduler", "feature_extractor")):
            return bool(self._folder(component).needed)
        with suppress(UsageError):
            has_weights = self._packed_in(component) or any(map(_is_weights, self._folder(component).names))
            return self.has_config(component) and bool(has_weights)
        return False

    def is_on_disk(self, component: str) -> bool:
        """Whether `fetch` has nothing to download or unpack."""
        if not self.provides(component):
            return False
        if file := self._packed_in(component):
            return file.is_unpacked(component, self.config(component))
        return self._folder(component).repository.is_downloaded(self._folder(component).needed)

    def config(self, component: str) -> dict[str, Any]:
        if component != "scheduler":
            return self._folder(component).read("config.json")
        declared = self._single_file.scheduler_settings if self._single_file else {}
        return self._folder(component).read(_SCHEDULER) | declared

    def variant(self, component: str) -> str | None:
        return None if self._packed_in(component) else self._folder(component).variant

    def fetch(self, component: str) -> list[Path]:
        """The files that loading `component` reads."""
        if file := self._packed_in(component):
            return file.unpack(component, self.class_of(component), self.config(component))
        folder = self._folder(component)
        if not self.provides(component):
            where = f"{folder.repository.key}: {folder.repository.path}"
            raise UsageError(f"{where} lacks its {component} (weights must be .safetensors).")
        return folder.repository.fetch(folder.needed)

    def _packed_in(self, component: str) -> SingleFile | None:
        if component == "vae" and self._config.vae:
            return self._vae_file
        file = self._single_file
        return file if file and file.holds(component, self.index[component][1]) else None

    def _folder(self, component: str) -> _Folder:
        if component == "vae" and self._config.vae and not is_single_file(self._config.vae):
            return self._vae_folder
        is_flat = not any("/" in name and name.partition("/")[0] in self.index for name in self._repository.names)
        if is_flat and "config.json" in self._repository.names:  # diffusers' first layout: one model, no subfolders
            return _Folder(self._repository, "", self._config.variant, only_scheduler=component == "scheduler")
        return _Folder(self._repository, f"{component}/", self._config.variant)

    @cached_property
    def _vae_file(self) -> SingleFile | None:
        path = self._config.vae or ""
        return SingleFile(fetch_file(path, "model.vae"), "model.vae", alone="vae") if is_single_file(path) else None

    @cached_property
    def _vae_folder(self) -> _Folder:
        repository = Repository(self._config.vae or "", "model.vae", first="*config.json")
        folder = _Folder(repository, "vae/" if INDEX in repository.names else "", self._config.variant)
        own = _Folder(self._repository, "vae/", None)
        if "config.json" in own.names:
            _check_replacement(repository.path, folder.read("config.json"), own.read("config.json"))
        return folder


def _check_replacement(path: str, new: dict[str, Any], old: dict[str, Any]) -> None:
    old, new = ({"scaling_factor": 0.18215} | config for config in (old, new))  # SD 1.5's are older than that key
    for key in ("_class_name", "latent_channels", "z_dim", "scaling_factor", "shift_factor"):
        if key in old and key in new and new[key] != old[key]:
            raise UsageError(
                f"model.vae: {path} has {key} {new[key]}, and the model's own VAE {old[key]}. "
                "It belongs to another family, whose latents mean nothing to this one."
            )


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
