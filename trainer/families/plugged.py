"""A plug-in's family as one of ours. Its small, stable surface meets the internal one here, and nowhere else."""

from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from trainer import plugins
from trainer.base import activity
from trainer.base.entry_points import load_plugin
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.data.references import ReferenceView
from trainer.families.base import Family, ImageRequest, Models
from trainer.families.distilled import FewSteps
from trainer.families.flow import FlowFamily, PatchedLatent, with_references
from trainer.families.inputs import Inputs, Rows, Sizes, Tensors
from trainer.families.inputs.clips import ClipFormat, ClipLatent, ClipMask
from trainer.families.inputs.latents import Latent
from trainer.families.inputs.references import Reference
from trainer.families.inputs.text import Text
from trainer.families.loading.components import Components
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.original import OriginalLayout, Stack
from trainer.families.lora_layout import LoraLayout
from trainer.families.models.qwen_image import QwenLatent

_LATENTS: dict[str, type[Latent]] = {
    "AutoencoderKL": PatchedLatent,
    **dict.fromkeys(["AutoencoderKLQwenImage", "AutoencoderKLWan"], QwenLatent),
}


def load_family(name: str) -> type[Family]:
    kind = load_plugin("families", name, "model.family")
    if not (isinstance(kind, type) and issubclass(kind, plugins.Family)):
        raise UsageError(f"The plug-in `{name}` should be a subclass of trainer.plugins.Family, but is {kind!r}.")
    if missing := sorted({*kind.__abstractmethods__, *(key for key in ("name", "pipeline") if not hasattr(kind, key))}):
        raise UsageError(f"The plug-in `{name}` ({kind.__module__}) lacks {', '.join(missing)}.")
    if kind.name != name:
        raise UsageError(f"The plug-in `{name}` calls itself `{kind.name}`. Its entry point should have that name.")
    return type(kind.__name__, (Plugged,), {"name": name, "pipeline_classes": (kind.pipeline.__name__,), "kind": kind})


class Plugged(FlowFamily):
    kind: type[plugins.Family]

    def __init__(self, files: ModelFiles, config: Config) -> None:
        kind = self.kind
        files.own_classes = {own.__name__: own for own in (kind.pipeline, *kind.classes) if not _is_stock(own)}
        super().__init__(files, config)
        if (vae := files.index.get("vae", ["", None])[1]) not in _LATENTS or (kind.fps and vae != "AutoencoderKLWan"):
            raise UsageError(f"The plug-in `{self.name}` cannot have a {vae}. Its VAE may be {', '.join(_LATENTS)}.")
        components = self.components
        self._plugin = plugin = kind(self._settings, config.model.max_tokens or kind.default_tokens)
        self.latent = (ClipLatent if kind.fps else _LATENTS[vae])(components)
        self.mask = (ClipMask if kind.fps else self._mask_class)(components, self.latent)
        self.text, self.original = _Text(components, plugin), _Names(components, plugin)
        self.lora = _Lora(components, self.original, plugin)
        if kind.references[-1]:
            self.reference = _Reference(components, self.latent, plugin)

    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text, (_, *references) = inputs["text"].items(), with_references(noisy, inputs)
        batch = plugins.Batch(noisy=noisy, sigmas=timesteps, text={n: list(t) for n, t in text}, references=references)
        if (velocity := self._plugin.predict(models[self.denoiser], batch)).shape != noisy.shape:
            raise UsageError(f"The plug-in `{self.name}` predicts {list(velocity.shape)} for {list(noisy.shape)}.")
        return velocity

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        text, negative = ({n: rows[0][None] for n, rows in own.items()} for own in (request.text, request.negative))
        options = {"output_type": "np", "height": request.height, "width": request.width, **options}
        options |= {"generator": request.generator, "num_frames": self.clips and request.frames}
        options |= {"num_inference_steps": request.steps, "guidance_scale": request.guidance}
        given = {name: value for name, value in options.items() if value is not None}
        own = plugins.Request(text=text, negative=negative, references=list(request.references), options=given)
        with pipeline.transformer.register_forward_hook(lambda *_: activity.current().advance(0)):
            return self._plugin.generate(pipeline, own)

    @property
    def architecture(self) -> str:
        return self.name

    def original_name(self, name: str) -> str:
        return self._plugin.original_name(name)

    @property
    def clips(self) -> ClipFormat | None:
        return ClipFormat(self.kind.fps, self.kind.clip_lengths) if self.kind.fps else None

    @property
    def _few_steps(self) -> FewSteps:
        return FewSteps(8, self.kind.unguided)

    @property
    def _distillation_in_configs(self) -> str | None:
        return "its pipeline has is_distilled" if self.files.index.get("is_distilled") else None


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith(("diffusers.", "transformers."))


class _Text(Text):
    def __init__(self, components: Components, plugin: plugins.Family) -> None:
        super().__init__(components)
        self._plugin, self.max_tokens, self.is_trimmed = plugin, plugin.max_tokens, plugin.trims_text

    @property
    def version(self) -> int:
        return self._plugin.version

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return self._plugin.text_shapes()

    def _encode(self, pipeline: Any, captions: list[str]) -> Rows:
        return self.collate([self._checked(self._plugin.encode_text(pipeline, caption)) for caption in captions])

    def _checked(self, encoded: Tensors) -> Tensors:
        shapes, declared = {name: tuple(tensor.shape) for name, tensor in encoded.items()}, self.shapes({})
        if self.is_trimmed and "sequence" in shapes:
            shapes["sequence"] = max(shapes["sequence"][0], declared["sequence"][0]), *shapes["sequence"][1:]
        if shapes != declared:
            raise UsageError(f"The plug-in `{self._plugin.name}` encodes {shapes}, but its text_shapes are {declared}.")
        return encoded


class _Reference(Reference):
    def __init__(self, components: Components, latent: Latent, plugin: plugins.Family) -> None:
        super().__init__(components, latent)
        self._plugin, self.counts = plugin, plugin.references

    def fit(self, height: int, width: int) -> ReferenceView:
        multiple, sides = self._latent.side_multiple, self._plugin.reference_size(height, width)
        rows, columns = (max(side // multiple, 1) * multiple for side in sides)
        return ReferenceView.centred(rows, columns)


class _Names(OriginalLayout):
    exists = False  # no single file is written

    def __init__(self, components: Components, plugin: plugins.Family) -> None:
        super().__init__(components)
        self._plugin = plugin

    @cached_property
    def tensors(self) -> dict[str, Stack]:
        return {self._plugin.original_name(name): Stack((name,)) for name in self.shapes}


class _Lora(LoraLayout):
    def __init__(self, components: Components, original: OriginalLayout, plugin: plugins.Family) -> None:
        super().__init__(components, original)
        self._plugin, self.targets, self.comfy_prefix = plugin, plugin.lora_targets, plugin.comfy_prefix

    def comfy_name(self, layer: str) -> str:
        return self._plugin.original_name(layer)
