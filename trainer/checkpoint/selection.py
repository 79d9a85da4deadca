"""What `--checkpoint` names: a step, its folder, a LoRA file, an exported model, or the base model."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

import safetensors.torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from trainer.base.errors import UsageError
from trainer.base.text import as_file_name
from trainer.checkpoint.format import MARKER, Checkpoint, CheckpointMarker, Provenance, Relay, read_here
from trainer.checkpoint.output import Output
from trainer.checkpoint.retention import best_of, saved_scores
from trainer.checkpoint.snapshots import exported_metadata, newest_marker, own_snapshot_steps, public_name
from trainer.config import Config
from trainer.config.schema import ControlNetConfig
from trainer.families import Family, open_family
from trainer.families.loading.files import INDEXES
from trainer.families.loading.fingerprints import has_fingerprint
from trainer.families.loading.repository import is_single_file
from trainer.families.lora import Lora, adapter_from
from trainer.methods.lora.files import COMFY_FILE, DIFFUSERS_FILE, is_adapter_file, parse_lora, read_lora, relay_lora
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, Location, is_url, local_path, without_secrets

BASE, BEST = "base", "best"
_MOST_STRENGTH = 10
_OF_DATA = ("resolution", "frames", "fps")
_EXPORTED_FOR_DIFFUSERS = re.compile(r"pytorch_lora_weights(-v\d+)?\.safetensors$")
_ON_ANOTHER_MODEL = f"To use the LoRA on another model, give its file, {DIFFUSERS_FILE}, to --checkpoint."


class Selection(BaseModel):
    """The weights that `--checkpoint` selects. With no optional field set, it is the base model."""

    label: str
    path: str | None = None
    """A step of this run, or the folder of a checkpoint or a snapshot."""
    is_snapshot: bool = False
    marker: CheckpointMarker | None = None
    """The checkpoint's. For a snapshot, that of its run's newest checkpoint, if there still is one."""
    metadata: dict[str, str] = {}
    """That of a snapshot or a LoRA file, if SteadyTune exported it."""
    lora_file: str | None = None
    model: str | None = None
    controlnet: str | None = None

    @property
    def describes_itself(self) -> bool:
        """Whether the weights come with their title and trigger words."""
        return bool(self.marker or self.metadata)

    def folder_name(self, strength: float) -> str:
        """Where its samples or exports go. Refuses a strength that cannot be applied."""
        check_strength(strength)
        if strength != 1 and not (self.path or self.lora_file or self.controlnet):
            raise UsageError("--strength scales a change to the base model, and this is a whole model.")
        return self.label + f"-strength-{strength:g}" * (strength != 1)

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
        if model.expert and self.metadata.get("expert") in ("high", "low"):
            model = model.model_copy(update={"expert": self.metadata["expert"]})
        if self.marker:
            then = self.marker.provenance.parsed_config()
            model = model.model_copy(update=then.model.model_dump(include={"expert", "image_to_video", "family"}))
            model = model.model_copy(update={"revision": self.marker.provenance.revision_of(model)})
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


def check_strength(strength: float) -> None:
    if not abs(strength) <= _MOST_STRENGTH:
        raise UsageError(f"--strength should be from -{_MOST_STRENGTH} to {_MOST_STRENGTH}, but is {strength:g}.")


def select_checkpoint(config: Config, named: str | None) -> Selection:
    """Resolve `--checkpoint`. Without a name, it is the run's newest checkpoint."""
    output = Output.of(config)
    if named == BASE:
        return Selection(label=BASE)
    if named is None:
        if not (newest := output.checkpoints.newest_intact()):
            raise UsageError(
                f"There is no checkpoint in {output.checkpoints.folder}. `--checkpoint base` uses the model as it is."
            )
        return Selection(label=f"step-{newest.marker.step}", path=str(newest.marker.step), marker=newest.marker)
    if named == BEST or named.isdecimal():
        return _select_step(output, _best_step(output) if named == BEST else int(named))
    label = _label_of(named)
    if is_single_file(named):
        if is_adapter_file(config, named):
            return _select_lora_file(config, named, label)
        return Selection(label=label, model=named)
    folder = config.locate(named)
    if (step := re.search(r"step-(\d+)$", folder.address)) and folder.address in (
        output.checkpoints.at(int(step[1])).address,
        output.snapshot(int(step[1])).address,
    ):
        label = step[0]
    if (folder / MARKER).info():
        return Selection(label=label, path=named, marker=Checkpoint.open(folder).marker)
    if (folder / DIFFUSERS_FILE).info():
        return _select_snapshot_folder(config, named, label)
    if isinstance(folder, LocalLocation) and any((folder / name).info() for name in INDEXES):
        return Selection(label=label, model=named)
    if isinstance(folder, LocalLocation) and config.method == "controlnet" and (folder / "config.json").info():
        return Selection(label=label, controlnet=named)
    raise UsageError(
        f"--checkpoint: {folder} is not a step, a checkpoint's or a snapshot's folder, a .safetensors file or a local "
        "pipeline."
    )


def _best_step(output: Output) -> int:
    if not (best := best_of(saved_scores(output))):
        raise UsageError("No checkpoint is the best, since none has been validated. See validation.split.")
    if not best["step"]:
        raise UsageError(
            "No checkpoint is the best: the validation loss was lowest before training. "
            "Name a step, or use `--checkpoint base`."
        )
    return int(best["step"])


def _select_step(output: Output, step: int) -> Selection:
    """The step's checkpoint, or else its snapshot, which is never pruned."""
    if step in (saved := output.checkpoints.steps()):
        return Selection(label=f"step-{step}", path=str(step), marker=output.checkpoints.open(step).marker)
    newest = newest_marker(output)
    if step in (snapshots := own_snapshot_steps(output, newest)):
        metadata = exported_metadata(output.snapshot(step) / DIFFUSERS_FILE)
        return Selection(label=f"step-{step}", path=str(step), is_snapshot=True, marker=newest, metadata=metadata)
    steps = ", ".join(map(str, sorted({*saved, *snapshots}))) or "nothing"
    raise UsageError(f"{output.root} has no step {step}, only {steps}.")


def _select_lora_file(config: Config, path: str, label: str) -> Selection:
    file = config.locate(path)
    is_on_hub = path.startswith("https://huggingface.co/") or not file.info()
    return Selection(label=label, lora_file=path, metadata={} if is_on_hub else exported_metadata(file))


def _select_snapshot_folder(config: Config, path: str, label: str) -> Selection:
    """A folder with a LoRA. If it is a run's snapshot or final export, that run's checkpoints describe its model."""
    folder = config.locate(path)
    selection = Selection(label=label, path=path, is_snapshot=True, metadata=exported_metadata(folder / DIFFUSERS_FILE))
    if selection.metadata and (found := re.fullmatch(r"(.*/)?export(?:/step-(\d+))?/*", path)):
        output = Output(config.locate(found[1] or "."))
        newest = newest_marker(output)
        if not found[2] or int(found[2]) in own_snapshot_steps(output, newest):
            selection.marker = newest
    return selection


def _label_of(path: str) -> str:
    """A folder's name for foreign weights, with as much of their path as tells them from other runs'."""
    parts, words = (
        (without_secrets(path) if is_url(path) else LocalLocation(local_path(path)).address).rstrip("/").split("/"),
        list[str](),
    )
    for part in reversed(parts):
        if part not in ("checkpoints", "export", DIFFUSERS_FILE, COMFY_FILE):
            words.insert(0, re.sub(r"\.(safetensors|gguf)$", "", part))
            if not re.fullmatch(r"step-\d+|pipeline|controlnet|model", words[0]):
                break
    return "-".join(["from", *map(as_file_name, words)])


def load_selection(config: Config, family: Family, selection: Selection, relay: Relay = read_here) -> Trained:
    """Read the selected weights. Only a LoRA file may be applied to other base weights than it was trained on."""
    if selection.lora_file and selection.metadata and _EXPORTED_FOR_DIFFUSERS.search(selection.lora_file):
        return _read_snapshot(config.locate(selection.lora_file), family, relay)
    if selection.lora_file:
        read = partial(read_lora, config, family, selection.lora_file, "--checkpoint", with_text=True)
        return Trained(lora=relay_lora(read, relay), metadata=selection.metadata)
    if not (path := selection.path):
        return Trained()
    output = Output.of(config)
    if selection.is_snapshot:
        if selection.marker:
            check_base(selection.marker, config, family)
        elif selection.metadata:
            _check_base_name(selection.metadata["base_model"], config)
        folder = output.snapshot(int(path)) if path.isdecimal() else config.locate(path)
        return _read_snapshot(folder / DIFFUSERS_FILE, family, relay)
    assert selection.marker
    folder = output.checkpoints.at(int(path)) if path.isdecimal() else config.locate(path)
    return trained_in(Checkpoint(folder, selection.marker), family, config, relay)


def check_base(marker: CheckpointMarker, config: Config, family: Family) -> None:
    """Refuse other base weights than those that the checkpoint's run trained on."""
    provenance = marker.provenance
    if has_fingerprint(family.files, [family.denoiser], provenance.denoiser):
        return
    then = provenance.parsed_config()
    message = (
        f"The run {then.output_dir} was trained on the weights that were then at {then.model.path}, and those at "
        f"{without_secrets(config.model.path)} differ. Put that model back, or add --set model.path=WHERE_IT_IS."
    )
    raise UsageError(f"{message} {_ON_ANOTHER_MODEL}" if provenance.adapters else message)


def _check_base_name(trained_on: str, config: Config) -> None:
    """Without its run's checkpoints, only the model's name tells what a snapshot was trained on."""
    if trained_on != (name := public_name(config.model.path)):
        raise UsageError(f"That LoRA was trained on {trained_on}, and model.path is {name}. {_ON_ANOTHER_MODEL}")


def trained_in(checkpoint: Checkpoint, family: Family, config: Config, relay: Relay = read_here) -> Trained:
    """`config` says where the checkpoint's base model is now."""
    marker = checkpoint.marker
    check_base(marker, config, family)
    group = "averaged" if config.export.averaged and checkpoint.has("averaged") else "weights"
    then = marker.provenance.parsed_config().model_copy(update={"model": config.model})

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in checkpoint.tensors(group, relay):
            yield name.removeprefix(f"{family.networks[0]}."), tensor

    if not marker.provenance.adapters:
        return Trained(step=marker.step, weights=weights, config=then)
    lora = adapters_in(checkpoint.tensors(group, relay), family, marker.provenance)
    family.lora.check_fits(lora, str(checkpoint.folder))
    return Trained(step=marker.step, lora=lora, config=then)


def _read_snapshot(file: Location, family: Family, relay: Relay) -> Trained:
    data = relay(file.read)
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError as error:
        raise UsageError(f"Cannot read {file}: {error}") from None
    if not (metadata := exported_metadata(data)):  # another trainer's
        return Trained(lora=parse_lora(family, data, f"--checkpoint: {file}", with_text=True))
    lora = family.lora.from_own_file(tensors)
    family.lora.check_fits(lora, str(file))
    return Trained(lora=lora, metadata=metadata)


def adapters_in(weights: Iterable[tuple[str, Tensor]], family: Family, provenance: Provenance) -> Lora:
    tensors, scale = dict(weights), provenance.parsed_config().lora.scale
    return {layer: adapter_from(tensors, ".".join(family.lora.locate(layer)), scale) for layer in provenance.adapters}
