"""What a family must say about itself, and the defaults that most share."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor, nn

from trainer.config.schema import ModelConfig, Precision, TimestepsConfig
from trainer.errors import UsageError
from trainer.families.loading.components import load_component, settings_of
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.single_file import Signature
from trainer.families.lora import Lora, is_text_layer, peft_layout
from trainer.families.objectives import Objective

Tensors = dict[str, Tensor]
Text = dict[str, Any]
"""Text tensors with a row for each caption. Where captions are trimmed, the rows are a list."""

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")

_CAPTIONS_MEASURED = 1000


def each_tensor(text: Text, change: Callable[[Tensor], Tensor]) -> Text:
    return {name: list(map(change, rows)) if isinstance(rows, list) else change(rows) for name, rows in text.items()}


class Family(ABC):
    name: ClassVar[str]
    pipeline_class: ClassVar[str]
    denoiser: ClassVar[str]
    lora_targets: ClassVar[tuple[str, ...]] = ATTENTION
    signatures: ClassVar[tuple[Signature, ...]] = ()
    """How to tell its single files. The first that matches counts."""
    has_single_file: ClassVar[bool] = False
    """It can be exported as one, by `single_file_layout`."""

    patch_size: ClassVar[int] = 1
    latent_tensors: ClassVar[int] = 2
    """A mean and a deviation, or only the first."""
    vae_memory_format: ClassVar[torch.memory_format] = torch.channels_last

    default_tokens: ClassVar[int]
    main_text_encoder: ClassVar[str] = ""
    """The ending of the names of the encoder and tokenizer that read most of a caption."""
    trims_text: ClassVar[bool] = False
    """Padding cannot change the output, so none is stored."""
    takes_clip_skip: ClassVar[bool] = False
    text_version: ClassVar[int] = 1
    """Part of every caption's key. Raise it when `encode_text` would give other tensors."""

    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self.files, self._config = files, config
        self.max_tokens = config.max_tokens or self.default_tokens

    @abstractmethod
    def encode_text(self, pipeline: Any, captions: list[str]) -> Text:
        """What the stock pipeline's `__call__` makes of these prompts: a `sequence`, and perhaps `pooled`."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, views: Tensor) -> Tensor:
        """Call the denoiser as the stock pipeline does. `views` has a row of `View`'s fields for each sample."""

    @abstractmethod
    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the longest row of `encode_text`, from the configs alone."""

    @abstractmethod
    def objective(self, timesteps: TimestepsConfig) -> Objective: ...

    @property
    @abstractmethod
    def architecture(self) -> str:
        """Its name in the ModelSpec metadata of exports."""

    def check_config(self) -> None:
        """Refuse the `model` keys that would do nothing."""
        if self._config.guidance is not None and not self.embeds_guidance:
            raise UsageError(
                f"model.guidance is for distilled models that take it as an input. This {self.name} does not."
            )
        if self._config.clip_skip > 1 and not self.takes_clip_skip:
            raise UsageError(f"model.clip_skip is for SD 1.5 and 2.x, and this model is {self.name}.")

    # Text

    def encode_unconditional(self, pipeline: Any) -> Text:
        """What the stock pipeline guides away from when it has no negative prompt."""
        return self.encode_text(pipeline, [""])

    def count_tokens(self, pipeline: Any, caption: str) -> int:
        """Before it is cut to `max_tokens`."""
        return len(getattr(pipeline, f"tokenizer{self.main_text_encoder}")(caption, verbose=False).input_ids)

    def text_values(self, captions: Sequence[str]) -> int:
        """How many numbers their entries hold. An estimate, if they are trimmed and many."""
        values = len(captions) * sum(map(math.prod, self.text_shapes().values())) if captions else 0
        if not (self.trims_text and captions):
            return values
        pipeline = self.assemble({"tokenizer": self.load("tokenizer")})
        some = captions[:: math.ceil(len(captions) / _CAPTIONS_MEASURED)]
        tokens = sum(min(self.count_tokens(pipeline, caption), self.max_tokens) for caption in some)
        return values * tokens // (len(some) * self.max_tokens)

    def stack_text(self, rows: Sequence[Tensors]) -> Text:
        join = list if self.trims_text else torch.stack
        return {name: join([row[name] for row in rows]) for name in rows[0]}

    @property
    def text_components(self) -> list[str]:
        return sorted(name for name in self.files.components if name.startswith(("text_encoder", "tokenizer")))

    @property
    def text_settings(self) -> dict[str, Any]:
        """All besides the encoders that can change the text tensors."""
        return {"max_tokens": self.max_tokens}

    @property
    def text_precision(self) -> Precision:
        """That in which the encoder was published."""
        name = f"text_encoder{self.main_text_encoder}"
        config = self.files.config(name if name in self.files.components else "text_encoder")
        published: dict[object, Precision] = {"float32": "fp32", "float16": "fp16"}
        return published.get(config.get("dtype") or config.get("torch_dtype"), "bf16")

    # Latents

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensors:
        """The posterior's mean and deviation, in the denoiser's units, of pixels in [-1, 1]."""
        posterior = vae.encode(pixels).latent_dist
        centre, spread = self._latent_statistics(vae, posterior.mean.device)
        return {"mean": (posterior.mean.float() - centre) / spread, "std": posterior.std.float() / spread}

    def tile(self, vae: Any, side: int) -> None:
        """Have it take larger images in squares of that many pixels, which overlap by a quarter."""
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = side, side // self.downscale

    def _latent_statistics(self, vae: Any, device: torch.device) -> tuple[Tensor | float, Tensor | float]:
        return vae.config.shift_factor or 0.0, 1 / vae.config.scaling_factor

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self.files.config("vae")["block_out_channels"]) - 1))

    @property
    def side_multiple(self) -> int:
        return self.downscale * self.patch_size

    @property
    def native_resolution(self) -> int:
        return int(self.settings.get("sample_size", 128)) * self.downscale

    def latent_shape(self, height: int, width: int) -> tuple[int, ...]:
        vae = settings_of(self.files, "vae")
        return vae.get("latent_channels") or vae["z_dim"], height // self.downscale, width // self.downscale

    def latent_values(self, height: int, width: int) -> int:
        return self.latent_tensors * math.prod(self.latent_shape(height, width))

    # The denoiser

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.files, self.denoiser)

    @cached_property
    def layers(self) -> dict[str, torch.Size]:
        """Those that can have an adapter, with their weights' shapes."""
        modules = self.on_meta_device(self.denoiser).named_modules()
        return {name: layer.weight.shape for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}

    @property
    def text_layers(self) -> dict[str, torch.Size]:
        """The same for the text encoders, if this family can train them."""
        return {}

    def place_of(self, layer: str) -> tuple[str, str]:
        """Its component, and its name in that."""
        component, _, name = layer.partition(".")
        return (component, name) if is_text_layer(layer) else (self.denoiser, layer)

    def check_fits(self, lora: Lora, origin: str) -> None:
        for name, adapter in lora.items():
            shape = (self.text_layers if is_text_layer(name) else self.layers).get(name)
            if not (shape and adapter.fits(shape)):
                raise UsageError(f"{origin} is not a LoRA for this {self.name} model: its {name} does not fit.")

    @property
    def embeds_guidance(self) -> bool:
        return bool(self.settings.get("guidance_embeds"))

    @property
    def unused_layers(self) -> tuple[str, ...]:
        """Those that cannot affect the output. Ranks would wait for their gradients, so they stay frozen."""
        return ()

    def is_unused(self, name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{layer}." for layer in self.unused_layers))

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units to shard, inner ones first."""
        return self._modules_of(denoiser, "_repeated_blocks", "_no_split_modules")

    def repeated_blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units to compile."""
        return self._modules_of(denoiser, "_repeated_blocks") or self.blocks(denoiser)

    def _modules_of(self, denoiser: Any, *lists: str) -> list[nn.Module]:
        # diffusers names a model's blocks only in these private lists, and its own calls on them allow no sharding.
        kinds = {kind for name in lists for kind in getattr(denoiser, name) or ()}
        modules = reversed(list(denoiser.modules()))
        return [module for module in modules if kinds & {kind.__name__ for kind in type(module).__mro__}]

    # Loading

    def on_meta_device(self, component: str) -> Any:
        kind, config = self.files.class_of(component), self.files.config(component)
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(config)) if is_text_layer(component) else kind.from_config(config)

    def load(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """Without a `dtype`, the weights stay as they are stored, and are only mapped into memory."""
        return load_component(self.files, component, dtype)

    @property
    def scheduler_config(self) -> dict[str, Any]:
        """For sampling what this config trains."""
        kind, config = self._config.prediction_type, self.files.config("scheduler")
        config["_class_name"] = self.files.index["scheduler"][1]
        if self._config.zero_terminal_snr:  # sampling must begin at the last level (Lin et al. 2024, sec. 3.3)
            config |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
            if "rescale_betas_zero_snr" not in inspect.signature(self.files.class_of("scheduler")).parameters:
                config |= {"_class_name": "DDIMScheduler", "clip_sample": False}
        return config | ({} if kind in ("auto", "flow") else {"prediction_type": kind})

    def load_scheduler(self) -> Any:
        return getattr(diffusers, self.scheduler_config["_class_name"]).from_config(self.scheduler_config)

    def load_text_pipeline(self, dtype: torch.dtype, device: torch.device) -> Any:
        parts = {name: self.load(name, dtype) for name in self.text_components}
        return self.assemble({name: p.to(device) if isinstance(p, nn.Module) else p for name, p in parts.items()})

    def assemble(self, parts: dict[str, Any]) -> Any:
        """The stock pipeline with nothing in it but these components."""
        pipeline_class = getattr(diffusers, self.pipeline_class)
        arguments = self.files.index | dict.fromkeys(self.files.slots) | {"requires_safety_checker": False} | parts
        accepted = inspect.signature(pipeline_class).parameters
        return pipeline_class(**{name: value for name, value in arguments.items() if name in accepted})

    # Using what was trained

    @property
    def lora_metadata(self) -> dict[str, str]:
        return {}

    def comfy_layout(self, lora: Lora) -> Tensors:
        """ComfyUI knows diffusers' names under this prefix, and patches its fused layers slice by slice."""
        return peft_layout(lora, "transformer.")

    def single_file_layout(self, component: str, weights: Tensors) -> Tensors:
        raise NotImplementedError

    def sampling_arguments(self, text: Text, negative: Text, steps: int | None, guidance: float | None) -> dict:
        """For the stock pipeline's `__call__`, whose defaults stand in for None."""
        names = {"sequence": "prompt_embeds", "pooled": "pooled_prompt_embeds"}
        arguments = {names[name]: rows for name, rows in text.items()}
        if self.takes_negative_prompt:
            arguments |= {f"negative_{names[name]}": rows for name, rows in negative.items()}
        chosen = {"num_inference_steps": steps, "guidance_scale": guidance}
        return arguments | {name: value for name, value in chosen.items() if value is not None}

    @property
    def takes_negative_prompt(self) -> bool:
        return True
