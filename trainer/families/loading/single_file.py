"""A checkpoint as people download it: one .safetensors file, with the original repository's names.

Each component is converted to diffusers' layout once on each host. After that it is mapped and hashed like any other.
"""

import json
import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.loaders.single_file_utils import SingleFileComponentError, create_diffusers_clip_model_from_ldm
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer import activity
from trainer.digests import digest_values
from trainer.errors import UsageError
from trainer.families.loading.host_lock import assets_folder, host_lock
from trainer.storage import LocalLocation, StorageError

log = logging.getLogger(__name__)

DENOISER_PREFIX = "model.diffusion_model."
_PREFIXES = {
    "vae": ("first_stage_model.", "vae."),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0.", "text_encoders.clip_l."),
    "text_encoder_2": ("conditioner.embedders.1.", "text_encoders.clip_g."),
    "T5EncoderModel": ("text_encoders.t5xxl.",),
}
_SIGNS_OF_QUANTISING = ("scale_weight", "weight_scale", "scaled_fp8", "absmax", "comfy_quant", "qweight")
_SIGNS_OF_ADAPTERS = ("lora_", "lora.", "lokr_", "hada_")


class Signature(NamedTuple):
    """A file is of the model `base` if its denoiser has these tensors, with these last dimensions."""

    widths: dict[str, int]
    base: str | None
    """None where models that train or sample differently have the same shapes."""


class SingleFileFormat(NamedTuple):
    """How a family's single files are recognised and written."""

    signatures: tuple[Signature, ...] = ()
    """The signatures to try, in order. The first match wins."""
    layout: Callable[[str, dict[str, Tensor], dict[str, Any]], dict[str, Tensor]] | None = None
    """Renames a component's weights for export, given the denoiser's config. None if the family has no such export."""


class SingleFile:
    def __init__(self, path: Path, key: str, alone: str | None = None) -> None:
        """Tensors without a known prefix belong to the component `alone`, by default the denoiser."""
        self.path, self._key, self._alone = path, key, alone
        LocalLocation(path).open().close()  # safetensors reports any file that it cannot open as missing
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                self._shapes = {name: tensor.get_shape() for name, tensor in slices.items()}
                self._dtypes = {name: tensor.get_dtype() for name, tensor in slices.items()}
                self._metadata = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UsageError(f"{key}: cannot read {path}. Is its download complete? {error}") from None
        if any(sign in name for name in self._shapes for sign in _SIGNS_OF_ADAPTERS):
            raise UsageError(f"{key}: {path} is an adapter, not a model. To start from a LoRA, set lora.init_from.")
        if any(name.startswith("edm_") for name in self._shapes):
            raise UsageError(f"{key}: {path} has an EDM schedule, as Playground and CosXL do, which is not supported.")

    def matches(self, signature: Signature) -> bool:
        widths = {name.removeprefix(DENOISER_PREFIX): shape[-1] for name, shape in self._shapes.items() if shape}
        return signature.widths.items() <= widths.items()

    @property
    def scheduler_settings(self) -> dict[str, Any]:
        """The scheduler settings that SD and SDXL fine-tunes declare, by empty tensors or in their header."""
        predicts_v = "v_pred" in self._shapes or self._metadata.get("modelspec.prediction_type") == "v"
        prediction = {"prediction_type": "v_prediction"} if predicts_v else {}
        return prediction | ({"rescale_betas_zero_snr": True} if "ztsnr" in self._shapes else {})

    def holds(self, component: str, class_name: str) -> bool:
        return bool(self._names_of(component, class_name))

    def is_unpacked(self, component: str, config: dict[str, Any]) -> bool:
        return self._folder_for(component, config).exists()

    def unpack(self, component: str, model_class: Any, config: dict[str, Any]) -> list[Path]:
        folder = self._folder_for(component, config)
        if not folder.exists():
            with activity.phase(f"unpacking {component}"), host_lock(str(folder.path.parent)):
                if not folder.exists():
                    self._fill(folder, component, model_class, config)
        return sorted(folder.path.iterdir())

    def _fill(self, folder: LocalLocation, component: str, model_class: Any, config: dict[str, Any]) -> None:
        shutil.rmtree(folder.path.parent, ignore_errors=True)  # what an earlier file of this name held
        log.info("Unpacking the %s of %s into %s", component, self.path, folder)
        try:
            with folder.staged() as draft:
                self._convert(component, model_class, config, draft.path)
        except (SafetensorError, StorageError) as error:
            raise UsageError(f"{error} Set HF_ASSETS_CACHE to a writable folder with enough disk space.") from None

    def _folder_for(self, component: str, config: dict[str, Any]) -> LocalLocation:
        file = LocalLocation(self.path.resolve())
        version = digest_values((info := file.info()) and info.stamp, config)
        return LocalLocation(assets_folder() / "unpacked" / digest_values(file.address) / component / version)

    def _names_of(self, component: str, class_name: str) -> dict[str, str]:
        """The names of a component's tensors in the file, by the names that diffusers' converter expects."""
        is_denoiser = component in ("unet", "transformer")
        prefixes = (DENOISER_PREFIX,) if is_denoiser else _PREFIXES.get(class_name) or _PREFIXES.get(component, ())
        prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in self._shapes)), None)
        if prefix is None and component != self._alone and not (is_denoiser and self._alone is None):
            return {}
        names = [name for name in self._shapes if name.startswith(prefix or "")]
        if prefix is None:
            others = tuple(other for group in _PREFIXES.values() for other in group)
            names = [name for name in names if not name.startswith((*others, "text_encoders."))]
        keeps_prefix = component.startswith("text_encoder")
        return {name if keeps_prefix else name.removeprefix(prefix or ""): name for name in names}

    def _convert(self, component: str, model_class: Any, config: dict[str, Any], folder: Path) -> None:
        names = self._names_of(component, model_class.__name__)
        if any(sign in name for name in names for sign in _SIGNS_OF_QUANTISING):
            raise UsageError(f"{self._key}: the {component} in {self.path} is quantised. Use the bf16 or fp16 file.")
        dtype = self._main_dtype(list(names.values()))
        with safe_open(self.path, "pt") as file:
            tensors = {new: file.get_tensor(old) for new, old in names.items()}
        for name, tensor in tensors.items():
            tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
            activity.current().advance(0)
        (folder / "config.json").write_text(json.dumps(config))
        try:
            save = _save_model if issubclass(model_class, diffusers.ModelMixin) else _save_text_encoder
            save(model_class, tensors, dtype, folder)
        except (IndexError, KeyError, NotImplementedError, RuntimeError, SingleFileComponentError, ValueError) as error:
            raise UsageError(
                f"{self._key}: the {component} in {self.path} is not a {model_class.__name__} like that of the "
                f"base model ({type(error).__name__}: {str(error).strip()[:300]}). Check it, and model.base."
            ) from None

    def _main_dtype(self, names: list[str]) -> torch.dtype:
        """The dtype that most of these weights have, or bf16 for fp8. bf16 holds every fp8 value."""
        weights: Counter[str] = Counter()
        for name in names:
            weights[self._dtypes[name]] += math.prod(self._shapes[name])
        commonest = weights.most_common(1)[0][0]
        return {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16}.get(commonest, torch.bfloat16)


def _save_text_encoder(model_class: Any, tensors: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    if model_class.__name__ == "T5EncoderModel":
        tensors = {name.partition(".transformer.")[2] or name: tensor for name, tensor in tensors.items()}
    else:  # diffusers documents no way to convert a text encoder alone
        model = create_diffusers_clip_model_from_ldm(model_class, tensors, config=str(folder), torch_dtype=dtype)
        tensors = _full_state(model)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def _save_model(model_class: Any, tensors: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    with torch.device("meta"):
        wanted = model_class.from_config(model_class.load_config(folder)).state_dict()
    offered = sum(tensor.numel() for name, tensor in tensors.items() if not name.startswith(("model_ema.", "loss.")))
    if any(name not in tensors or tensors[name].shape != tensor.shape for name, tensor in wanted.items()):
        prefix = DENOISER_PREFIX if model_class is diffusers.UNet2DConditionModel else ""
        prefixed = {prefix + name: tensor for name, tensor in tensors.items()}
        tensors = _full_state(model_class.from_single_file(prefixed, config=str(folder), dtype=dtype))
    # diffusers drops what the config has no place for, such as further blocks. A stray norm or marker is no loss.
    if offered > (used := sum(tensor.numel() for tensor in wanted.values())) * 1.0001:
        raise ValueError(f"it has {offered:,} weights, not {used:,}")
    weights = {name: tensors[name].contiguous() for name in wanted}
    save_file(weights, folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})


def _full_state(model: Any) -> dict[str, Tensor]:
    state: dict[str, Tensor] = model.state_dict()
    if missing := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"it lacks {missing[0]}")
    return state
