"""What `--checkpoint` names: a step, a checkpoint's folder, a LoRA file, an exported model, or the base model."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from trainer.checkpoint.format import MARKER, Checkpoint, Marker, Provenance, Relay, read_here
from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import best_of, saved_scores
from trainer.config import Config
from trainer.config.schema import ControlNetConfig
from trainer.errors import UsageError
from trainer.families import Family, open_family
from trainer.families.loading.files import INDEX
from trainer.families.loading.fingerprints import sampled_fingerprint
from trainer.families.loading.repository import is_single_file
from trainer.families.lora import Lora, adapter_from
from trainer.model.lora_files import is_adapter_file, read_lora, relay_lora
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location

log = logging.getLogger(__name__)

BASE, BEST = "base", "best"
_OF_DATA = ("resolution", "frames", "fps")


class Selection(BaseModel):
    """The weights that `--checkpoint` selects. With no optional field set, it is the base model."""

    label: str
    marker: Marker | None = None
    lora_file: str | None = None
    model: str | None = None
    controlnet: str | None = None

    def open_model(self, config: Config) -> tuple[Config, Family]:
        """The selected model's family, and the config with the values that the checkpoint's run resolved."""
        model, data = config.model, config.data
        if self.model:
            own_base = model.base if is_single_file(model.path) else model.path
            base = own_base if is_single_file(self.model) else None
            model = model.model_copy(update={"path": self.model, "base": base, "revision": None})
        changes: dict[str, object] = {}
        if self.controlnet:
            changes = {"method": "controlnet", "controlnet": ControlNetConfig(init_from=self.controlnet)}
        if self.marker:
            then = self.marker.provenance.parsed_config()
            model = model.model_copy(update=then.model.model_dump(include={"expert", "image_to_video"}))
            named = open_family(config.model_copy(update={"model": model})).name
            if (trained := self.marker.provenance.family) != named:
                raise UsageError(f"The checkpoint is of the family {trained}, but model.path is {named}.")
            resolved = then.model.model_dump(include={"prediction_type", "zero_terminal_snr", "clip_skip"})
            model = model.model_copy(update=resolved)
            data = data.model_copy(update={key: getattr(data, key) or getattr(then.data, key) for key in _OF_DATA})
            if "controlnet" in (then.method, config.method):
                start = config.controlnet.init_from if then.controlnet.init_from else None  # which may have moved
                controlnet = then.controlnet.model_copy(update={"init_from": start or then.controlnet.init_from})
                changes = {"method": then.method, "controlnet": controlnet}
        config = config.model_copy(update={"model": model, "data": data, **changes})
        return config, open_family(config)


def select_checkpoint(config: Config, named: str | None) -> Selection:
    """Resolve `--checkpoint`. Without a name, it is the run's newest checkpoint."""
    checkpoints = Output.of(config).checkpoints
    if named == BASE:
        return Selection(label=BASE)
    if named == BEST:
        if not (best := best_of(saved_scores(Output.of(config)))):
            raise UsageError("No checkpoint is the best, since none has been validated. See validation.split.")
        named = str(best["step"])
    if named is None:
        if not (newest := checkpoints.newest_intact()):
            raise UsageError(
                f"There is no checkpoint in {checkpoints.folder}. `--checkpoint base` uses the model as it is."
            )
        return Selection(label=f"step-{newest.marker.step}", marker=newest.marker)
    if named.isdecimal() and int(named) not in (steps := checkpoints.steps()):
        raise UsageError(f"{checkpoints.folder} has no step {named}, only {', '.join(map(str, steps)) or 'nothing'}.")
    if is_single_file(named):
        label = f"from-{Path(named).stem}"
        if is_adapter_file(config, named):
            return Selection(label=label, lora_file=named)
        return Selection(label=label, model=named)
    folder = _folder_of(config, named)
    if named.isdecimal() or (folder / MARKER).info():
        marker = Checkpoint.open(folder).marker
        return Selection(label=f"step-{marker.step}", marker=marker)
    if isinstance(folder, LocalLocation) and (folder / INDEX).info():
        return Selection(label=f"from-{folder.path.resolve().name}", model=named)
    if isinstance(folder, LocalLocation) and config.method == "controlnet" and (folder / "config.json").info():
        return Selection(label=f"from-{folder.path.resolve().name}", controlnet=named)
    raise UsageError(
        f"--checkpoint: {folder} is not a step, a checkpoint's folder, a .safetensors file or a local pipeline."
    )


def load_selection(
    config: Config, family: Family, named: str | None, selection: Selection, relay: Relay = read_here
) -> Trained:
    if selection.lora_file:
        read = partial(read_lora, config, family, selection.lora_file, "--checkpoint", with_text=True)
        return Trained(lora=relay_lora(read, relay))
    if not selection.marker:
        return Trained()
    then = selection.marker.provenance
    folder = _folder_of(config, named if named and named != BEST else str(selection.marker.step))
    if then.denoiser != sampled_fingerprint(family.files, [family.denoiser]):
        log.warning("%s was trained on other weights than those of %s.", folder, config.model.path)
    return trained_in(Checkpoint(folder, selection.marker), family, config, relay)


def trained_in(checkpoint: Checkpoint, family: Family, config: Config, relay: Relay = read_here) -> Trained:
    marker = checkpoint.marker
    group = "averaged" if config.export.averaged and checkpoint.has("averaged") else "weights"

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in checkpoint.tensors(group, relay):
            yield name.removeprefix(f"{family.networks[0]}."), tensor

    if not marker.provenance.adapters:
        return Trained(step=marker.step, weights=weights)
    lora = adapters_in(checkpoint.tensors(group, relay), family, marker.provenance)
    family.lora.check_fits(lora, str(checkpoint.folder))
    return Trained(step=marker.step, lora=lora)


def adapters_in(weights: Iterable[tuple[str, Tensor]], family: Family, provenance: Provenance) -> Lora:
    tensors, scale = dict(weights), provenance.parsed_config().lora.scale
    return {layer: adapter_from(tensors, ".".join(family.lora.locate(layer)), scale) for layer in provenance.adapters}


def _folder_of(config: Config, named: str) -> Location:
    return Output.of(config).checkpoints.at(int(named)) if named.isdecimal() else config.locate(named)
