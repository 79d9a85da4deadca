"""What a model family must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from trainer.base import activity
from trainer.base.errors import UsageError
from trainer.config.schema import Config, TimestepsConfig
from trainer.families.distilled import FewSteps, sign_of_distillation
from trainer.families.inputs import Input, Inputs, Rows
from trainer.families.inputs.clips import ClipFormat
from trainer.families.inputs.latents import Latent, Mask, VaeLatent
from trainer.families.inputs.references import Reference
from trainer.families.inputs.text import Text
from trainer.families.loading.components import Components
from trainer.families.loading.files import ModelFiles
from trainer.families.loading.original import OriginalLayout
from trainer.families.loading.single_file import SingleFileFormat
from trainer.families.lora_layout import LoraLayout
from trainer.families.noise import Diffusion, NoiseProcess
from trainer.parallel.context import can_split
from trainer.parallel.pipefusion import StageLayout

Models = Mapping[str, nn.Module]
"""The networks that a step runs, by their component names."""


class ImageRequest(NamedTuple):
    """One image or clip to generate. None stands for the stock pipeline's default."""

    text: Rows
    """The encoded prompt, as a batch of one. Like `negative`, it is empty for a family without text."""
    negative: Rows
    height: int
    width: int
    steps: int | None
    guidance: float | None
    generator: torch.Generator
    references: Sequence[Image.Image] = ()
    """The references, sized already."""
    frames: int = 1


class ByToken(NamedTuple):
    """A block's argument that has a value for each token. It may be a tuple of tensors, or None."""

    name: str
    dim: int
    items: int | None = None
    """If only this many of a tuple's first tensors cover the image."""
    ndim: int | None = None
    """If it is by token only when it has this many axes."""


class RouteLayout(NamedTuple):
    """A denoiser's blocks, for token routing. Each takes the image's tokens first, and returns them last."""

    blocks: tuple[str, ...]
    """The lists of blocks that end the model, in order."""
    arguments: tuple[ByToken, ...] = ()
    is_text_first: bool = True
    """In a sequence that has both the text and the image."""


class Family(ABC):
    """A family's core is `inputs`, `noise_process`, `predict` and `generate`. The rest lives in its parts."""

    name: ClassVar[str]
    pipeline_classes: ClassVar[tuple[str, ...]]
    denoiser: ClassVar[str]
    """The denoiser's component name."""
    single_file: ClassVar[SingleFileFormat] = SingleFileFormat()
    schedulers: ClassVar[tuple[str, ...]] = (
        *("DDIMScheduler", "DDPMScheduler", "DEISMultistepScheduler", "DPMSolverMultistepScheduler"),
        *("DPMSolverSinglestepScheduler", "EulerAncestralDiscreteScheduler", "EulerDiscreteScheduler"),
        *("HeunDiscreteScheduler", "KDPM2DiscreteScheduler", "LCMScheduler", "UniPCMultistepScheduler"),
    )
    """The choices of `sample.scheduler`."""
    stages: ClassVar[StageLayout | None] = None
    """Where PipeFusion can cut the denoiser, if it can."""
    routing: ClassVar[RouteLayout | None] = None

    _latent_class: ClassVar[type[Latent]] = VaeLatent
    _mask_class: ClassVar[type[Mask]] = Mask
    _text_class: ClassVar[type[Text] | None] = None
    _reference_class: ClassVar[type[Reference] | None] = None
    _lora_class: ClassVar[type[LoraLayout]] = LoraLayout
    _reference_argument: ClassVar[str] = "image"
    """The argument of the pipeline's `__call__` that takes references."""
    _output_name: ClassVar[str] = "images"

    def __init__(self, files: ModelFiles, config: Config) -> None:
        if self.denoiser not in files.components:
            raise UsageError(f"model.path: {config.model.path} lists no {self.denoiser}, which {self.name} trains.")
        self.files, self._config = files, config.model
        self.components = components = self._open_components(config)
        self.original = OriginalLayout(components)
        self.latent, self.lora = self._latent_class(components), self._lora_class(components, self.original)
        self.text = self._text_class(components) if self._text_class else None
        self.reference = self._reference_class(components, self.latent) if self._reference_class else None
        self.mask = self._mask_class(components, self.latent)

    @property
    def prompt_reference(self) -> Reference | None:
        """What sizes the images that come with a sample prompt."""
        return self.reference

    @property
    def networks(self) -> list[str]:
        """The components that `predict` runs, in its order. A full fine-tune trains the first."""
        return [self.denoiser]

    @property
    def conditions(self) -> list[Input]:
        """The inputs that `predict` reads."""
        return [kind for kind in (self.reference, self.text) if kind]

    @property
    def inputs(self) -> list[Input]:
        """All the inputs of a sample. The order is part of a data set's identity."""
        return [self.latent, self.mask, *self.conditions]

    def noise_process(self, timesteps: TimestepsConfig) -> NoiseProcess:
        return Diffusion(self.components.scheduler_config, self._config.prediction_type, timesteps)

    @abstractmethod
    def predict(self, models: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        """Call the denoiser as the stock pipeline does, and return its estimate of the process's target.

        `noisy` and the result are (batch, channels, *grid). `timesteps` is (batch,), in the process's units: int64
        indices for diffusion, and fp32 sigmas in [0, 1] for flow matching. `inputs` has the `conditions` in the run's
        precision, and `inputs["view"]["geometry"]`, which is (batch, 7): the fields of `View`, in pixels.
        """

    def predict_latents(
        self, networks: Models, noisy: Mapping[str, Tensor], timesteps: Tensor, inputs: Inputs
    ) -> dict[str, Tensor]:
        """One forward pass: the denoiser's estimate of the target of each noisy latent, by the latent's name."""
        return {self.latent.name: self.denoise(networks, noisy[self.latent.name], timesteps, inputs)}

    def denoise(self, networks: Models, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        """Call `predict` on a batch's cached inputs."""
        return self.predict(networks, noisy, timesteps, inputs)

    def sample(
        self, pipeline: Any, text: Rows, negative: Rows, references: Sequence[Image.Image], **options: Any
    ) -> NDArray:
        """Call `generate` for one image or clip. `options` are the pipeline's arguments, with None for a default."""
        names = ("height", "width", "num_inference_steps", "guidance_scale", "generator")
        height, width, steps, guidance, generator = (options.pop(name) for name in names)
        frames = options.pop("num_frames")
        request = ImageRequest(text, negative, height, width, steps, guidance, generator, references, frames)
        return self.generate(pipeline, request, **options)

    has_controlnet: ClassVar[bool] = False
    is_flow: ClassVar[bool] = False
    comfy_naming: ClassVar[str] = "diffusers"
    trains_text_encoders: ClassVar[bool] = False
    has_lora_loader: ClassVar[bool] = True

    @property
    def lora_targets(self) -> tuple[str, ...]:
        return self.lora.targets

    @property
    def never_targeted(self) -> tuple[str, ...]:
        return self.lora.never_targeted

    @property
    def comfy_prefix(self) -> str | None:
        return self.lora.comfy_prefix

    @property
    def lora_metadata(self) -> dict[str, str]:
        return self.lora.metadata

    def check_lora_file(self, origin: str, metadata: Mapping[str, str]) -> None:
        self.lora.check_file(origin, metadata)

    def original_name(self, name: str) -> str:
        return name

    def generate(self, pipeline: Any, request: ImageRequest, **options: Any) -> NDArray:
        """Run the stock pipeline with `options`, and return (frames, height, width, channels) in [0, 1]."""
        names = {"sequence": "prompt_embeds", "pooled": "pooled_prompt_embeds"}
        options |= {names[name]: rows for name, rows in request.text.items()}
        if self.takes_negative_prompt:
            options |= {f"negative_{names[name]}": rows for name, rows in request.negative.items()}
        if references := request.references:
            options[self._reference_argument] = list(references) if len(references) > 1 else references[0]
        options |= {"num_inference_steps": request.steps, "guidance_scale": request.guidance}
        output = pipeline(
            **{name: value for name, value in ({"output_type": "np"} | options).items() if value is not None},
            height=request.height,
            width=request.width,
            generator=request.generator,
            callback_on_step_end=_report_progress,
        )
        return getattr(output, self._output_name)

    @property
    def clips(self) -> ClipFormat | None:
        """None for a model of images."""
        return None

    @property
    def other_expert(self) -> str | None:
        """The component that denoises outside the trained one's timesteps. Only sampling loads it."""
        return None

    @property
    def sampling_components(self) -> list[str]:
        """What `generate` needs in its pipeline, besides the denoisers and the scheduler."""
        return self.latent.encoders

    @property
    def context_degrees(self) -> list[int]:
        """The numbers of ranks that can share a sample in training, each with as many heads."""
        if len(self.networks) > 1 or not can_split(self.files.class_of(self.denoiser)):
            return [1]
        heads = self._settings["num_attention_heads"]
        return [ranks for ranks in range(1, heads + 1) if heads % ranks == 0]

    @property
    @abstractmethod
    def architecture(self) -> str:
        """The model's name in the ModelSpec metadata of exports."""

    @property
    def takes_negative_prompt(self) -> bool:
        return True

    @property
    def distilled(self) -> FewSteps | None:
        """How the model is sampled, if it was distilled to a few steps."""
        return self._few_steps if self.sign_of_distillation else None

    @property
    def sign_of_distillation(self) -> str | None:
        return sign_of_distillation(self._config, self._distillation_in_configs)

    def check_config(self) -> None:
        """Refuse the `model` keys that would do nothing."""
        if self._config.guidance is not None and not self._embeds_guidance:
            raise UsageError(
                f"model.guidance is for distilled models that take it as an input. This {self.name} does not."
            )
        if self._config.clip_skip > 1 and not (self.text and self.text.takes_clip_skip):
            raise UsageError(f"model.clip_skip is for SD 1.5 and 2.x, and this model is {self.name}.")
        if self._config.reference_resolution and not self._reference_class:
            raise UsageError(f"model.reference_resolution is for editing models, and this model is {self.name}.")
        if self._config.expert and not self.other_expert:
            raise UsageError(
                f"model.expert is for Wan 2.2's models with two denoisers, and this {self.name} model has one. "
                "If model.path is an expert's single file, name its pipeline in model.base."
            )
        if self._config.distilled is True and not self._few_steps:
            raise UsageError(f"model.distilled would do nothing: {self.name} has no such models. Set sample.steps.")

    def is_unused(self, name: str) -> bool:
        """Whether a layer or parameter cannot affect the output. It stays frozen, or DDP would await its gradient."""
        return False

    def blocks(self, network: Any) -> list[nn.Module]:
        """A network's units of sharding, inner ones first."""
        # diffusers names a model's blocks only in these private lists, and its own calls on them allow no sharding.
        kind = self.files.class_of(self.denoiser)
        return modules_of(network, *kind._repeated_blocks or (), *kind._no_split_modules or ())

    def repeated_blocks(self, network: Any) -> list[nn.Module]:
        """A network's units of quantising and offloading."""
        return modules_of(network, *self.files.class_of(self.denoiser)._repeated_blocks or ()) or self.blocks(network)

    def compiled_blocks(self, network: Any, *, is_dynamic: bool) -> list[nn.Module]:
        """The repeated blocks, and what else pays. A transformer has next to nothing between them.

        A UNet's residual blocks each have widths of their own, and with dynamic shapes take many minutes to compile.
        """
        residual = [] if is_dynamic else modules_of(network, "ResnetBlock2D")
        return list(dict.fromkeys([*self.repeated_blocks(network), *residual]))

    def _open_components(self, config: Config) -> Components:
        return Components(self.files, config.model, self.name, self.denoiser)

    @property
    def _few_steps(self) -> FewSteps | None:
        """How the family's distilled models are sampled, if it has any."""
        return None

    @property
    def _distillation_in_configs(self) -> str | None:
        """What in the model's configs shows that it is distilled, as a clause to follow "since"."""
        return None

    @property
    def _settings(self) -> dict[str, Any]:
        return self.components.denoiser_settings

    @property
    def _embeds_guidance(self) -> bool:
        return bool(self._settings.get("guidance_embeds"))


def modules_of(model: nn.Module, *class_names: str) -> list[nn.Module]:
    """The model's modules of these classes or their subclasses, the last first."""
    modules = reversed(list(model.modules()))
    return [module for module in modules if any(kind.__name__ in class_names for kind in type(module).__mro__)]


def _report_progress(*_: object) -> dict[str, Any]:
    activity.current().advance(0)
    return {}
