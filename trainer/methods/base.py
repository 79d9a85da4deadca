"""The interface of a method: which parameters are trained, how they start, and what is exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from trainer.base.errors import UsageError
from trainer.config import Config
from trainer.families import Family
from trainer.families.inputs import DTYPES
from trainer.families.loading.repository import is_single_file
from trainer.methods.lora.files import Relay, training_lora
from trainer.methods.trained import Trained
from trainer.storage import LocalLocation, is_url, local_path, without_secrets

AdapterRanks = Mapping[str, int]
"""The layers that have an adapter, each with its rank. It is empty unless the method is LoRA."""

BuildComponent = Callable[[str], Any]
"""Gives the model's component of that name, either with its weights or on the meta device."""

WHOLE_MODEL_FORMATS = ("pipeline", "single-file")


class UsageExample(NamedTuple):
    """The Python code on a model card, which loads the export into a stock pipeline."""

    classes: list[str]
    """The names of the classes that the lines need imported."""
    lines: list[str]


class Method(ABC):
    """The defaults here are those of a method that trains every weight of one network, and adds no adapter."""

    has_snapshots: ClassVar[bool] = False
    """Whether the result is small enough to export during training, as `export.every` asks."""
    exported_copies: ClassVar[int] = 0
    """How many copies of the trained weights an export holds, apart from those inside a whole model."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The config keys that shape the trained parameters, so that a resume must refuse any change to them."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config = config
        self.family = family

    # What is trained, and how it starts

    @property
    def network(self) -> str:
        """The name of the component that is trained, or that gets the adapters."""
        return self.family.denoiser

    def check_files(self, *, is_resuming: bool) -> None:
        """Refuse a LoRA file in the config that does not fit the model, and warn of the tensors that are left out."""
        training_lora(self.config, self.family, warns=True)

    def choose_adapters(self, *, reads_files: bool = True) -> dict[str, int]:
        """The `AdapterRanks` of a new run. Without `reads_files`, the default targets stand in for `lora.init_from`."""
        return {}

    def build_networks(
        self, build: BuildComponent, adapter_ranks: AdapterRanks, adapter_names: Sequence[str]
    ) -> dict[str, Any]:
        """The networks that a step runs, by component name. Exactly the trained parameters require a gradient."""
        networks = {}
        for component in self.family.networks:
            is_trained = component == self.network
            networks[component] = build(component).train(is_trained)
            for name, parameter in networks[component].named_parameters():
                parameter.requires_grad_(is_trained and not self.family.is_unused(name))
        return networks

    def initialise(self, networks: Mapping[str, Any], relay: Relay) -> None:  # noqa: B027
        """Give the trained parameters their values for step 0, if those differ from the ones that were loaded."""

    # What is exported

    @abstractmethod
    def export_formats(self, asked: Collection[str] = (), strength: float = 1) -> list[str]:
        """The formats to write: those of `--format`, or else the config's. Refuses what this method cannot export."""

    def export_bytes(self, trained_weights: int, denoiser_weights: int) -> int:
        """The disk space of a run's export, given how many weights are trained and how many the denoiser has."""
        bytes_per_weight = DTYPES[self.config.export.dtype].itemsize
        total = self.exported_copies * trained_weights * bytes_per_weight
        for file_format in self.export_formats():
            if file_format in WHOLE_MODEL_FORMATS:
                total += denoiser_weights * bytes_per_weight + self._bytes_of_other_components()
        return total

    def architecture(self, file_format: str) -> str:
        """The `modelspec.architecture` of an export in that format."""
        return self.family.architecture

    def pipeline_options(self, strength: float) -> dict[str, Any]:
        """The arguments of the stock pipeline's call that apply a strength which the weights themselves cannot."""
        return {}

    # What the model card says

    @property
    @abstractmethod
    def title(self) -> str:
        """What the result is called in a sentence, such as "LoKr" or "full fine-tune"."""

    @property
    def hub_tags(self) -> list[str]:
        return []

    @property
    def comfy_file(self) -> str | None:
        """The name of the method's own file for ComfyUI, if it writes one."""
        return None

    def card_facts(self, trained: Trained) -> dict[str, object]:
        """The method's own rows in the card's table of settings."""
        return {}

    @abstractmethod
    def usage(self, base_model: str) -> UsageExample:
        """How to load the export with diffusers. `base_model` is a hub id, or the name of a folder or a single file."""

    def _among_known_formats(self, asked: Collection[str]) -> list[str]:
        """The formats that were asked for, in the order in which they are written."""
        known = ("lora", *WHOLE_MODEL_FORMATS)
        if unknown := set(asked) - set(known):
            raise UsageError(f"There is no format `{min(unknown)}`, only {', '.join(known)}.")
        return [file_format for file_format in known if file_format in asked]

    def _bytes_of_other_components(self) -> int:
        """The size of the encoders and tokenizers on this host's disk, which a whole model's export copies."""
        files = self.family.files
        copied = [name for name in files.components if name != self.family.denoiser and files.is_on_disk(name)]
        return sum(file.stat().st_size for name in copied for file in files.fetch(name))


def loader_name(base_model: str) -> str:
    """The name of the class method with which a diffusers pipeline loads that model."""
    return "from_single_file" if is_single_file(base_model) else "from_pretrained"


def public_name(path: str) -> str:
    """A model's name for files that get shared: a hub id or URL without credentials, or a local path's last part."""
    model = LocalLocation(local_path(path))
    is_local = model.exists() or (not is_url(path) and path.startswith(("/", "~", ".")))
    return model.path.resolve().name if is_local else without_secrets(path)
