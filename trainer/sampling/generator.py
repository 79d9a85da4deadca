"""The stock pipeline, with the trained weights in it."""

import io
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL.PngImagePlugin import PngInfo

from trainer import activity
from trainer.cache.keys import Precisions
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.memory import release_memory
from trainer.config import Config
from trainer.errors import RunError, UsageError
from trainer.export.lokr import lokr_settings
from trainer.families.base import DTYPES, Family, Text, each_tensor
from trainer.families.lora import Dora, is_text_layer, peft_layout
from trainer.model.quantisation import compress_frozen_layers
from trainer.model.trained import Trained
from trainer.sampling.jobs import Job
from trainer.storage import Location
from trainer.text import count

log = logging.getLogger(__name__)


WAYS_TO_SAVE = ("train.precision=bf16", "train.quantise=int8, for a LoRA", "a smaller sample.height and sample.width")


class NotFinite(RunError):
    pass


class ImageGenerator:
    """The text encoders are gone before the denoiser loads, so the device never holds both."""

    def __init__(self, config: Config, family: Family, device: torch.device) -> None:
        self._config, self._family, self._device = config, family, device
        self._dtype = DTYPES[config.train.precision]
        sample, multiple = config.sample, max(family.side_multiple, 8)
        usual = (config.data.resolution or family.native_resolution) // multiple * multiple
        self._size = {"height": sample.height or usual, "width": sample.width or usual}
        for key, side in self._size.items():
            if side % multiple:
                raise UsageError(f"sample.{key} is {side}. It should be a multiple of {multiple} for this model.")
        self.image_tokens = math.prod(self._size.values()) // family.side_multiple**2
        if sample.negative_prompt is not None and not family.takes_negative_prompt:
            raise UsageError(f"This {family.name} model is distilled, and takes no negative prompt.")

    @torch.no_grad()
    def encode(self, prompts: Collection[str], trained: Trained | None = None) -> None:
        """One at a time, so that an image does not depend on which others its rank draws."""
        family, negative = self._family, self._config.sample.negative_prompt
        pipeline = family.load_text_pipeline(DTYPES[Precisions.of(self._config, family).text_encoder], self._device)
        for name in filter(is_text_layer, family.text_components):
            (trained or Trained()).merged_into(getattr(pipeline, name), family, name)
        self._negative = (
            family.encode_unconditional(pipeline) if negative is None else family.encode_text(pipeline, [negative])
        )
        self._texts: dict[str, Text] = {}
        with activity.phase("encoding prompts", len(prompts)) as phase:
            for prompt in prompts:
                self._texts[prompt] = each_tensor(family.encode_text(pipeline, [prompt]), torch.Tensor.cpu)
                phase.advance()
        if cut := sum(family.count_tokens(pipeline, prompt) > family.max_tokens for prompt in prompts):
            log.warning("The text encoder reads only the start of %s.", count(cut, "over-long prompt"))
        del pipeline
        release_memory()

    def use(self, texts: dict[str, Text], negative: Text) -> None:
        """Instead of `encode`."""
        self._texts, self._negative = texts, negative

    @contextmanager
    def borrowing(self, denoiser: Any) -> Iterator[None]:
        """Instead of `load`. The VAE is on the device only meanwhile."""
        self._assemble(denoiser)
        try:
            yield
        finally:
            del self._pipeline

    @torch.no_grad()
    def load(self, trained: Trained) -> Any:
        """Returns the denoiser."""
        family = self._family
        self._assemble(denoiser := family.load(family.denoiser, self._dtype))
        with activity.phase("loading the checkpoint"):
            state = denoiser.state_dict()
            for name, tensor in trained.replacements(state):
                state[name].copy_(tensor)
            adapters = trained.adapters_of(family, family.denoiser)
            tensors = peft_layout(adapters, f"{family.denoiser}.")
            if settings := lokr_settings(family, trained.lora):
                denoiser.load_lora_adapter(tensors, prefix=family.denoiser, metadata=settings)
            elif tensors:
                self._pipeline.load_lora_weights(tensors)
            if not any(isinstance(adapter, Dora) for adapter in adapters.values()):  # which reads the frozen weights
                blocks = family.repeated_blocks(denoiser.requires_grad_(False))
                compress_frozen_layers(blocks, self._config.train, self._device, self._dtype)
        return denoiser.to(self._device)

    def _assemble(self, denoiser: Any) -> None:
        family = self._family
        vae = family.load("vae", self._dtype).to(self._device)
        self._pipeline = family.assemble({family.denoiser: denoiser, "vae": vae, "scheduler": family.load_scheduler()})
        self._pipeline.set_progress_bar_config(disable=True)

    def generate(self, job: Job) -> bytes:
        """A PNG that holds its prompt and seed."""
        sample, family = self._config.sample, self._family
        text, negative = (
            each_tensor(t, lambda x: x.to(self._device, self._dtype)) for t in (self._texts[job.prompt], self._negative)
        )
        arguments = family.sampling_arguments(text, negative, sample.steps, sample.guidance)
        noise = torch.Generator().manual_seed(job.seed % 2**63)  # on the CPU, so that every device starts alike
        arguments |= {"generator": noise, "callback_on_step_end": _show_life, "output_type": "np"}
        pixels = self._pipeline(**arguments, **self._size).images
        if not np.isfinite(pixels).all():
            raise NotFinite(
                f"The image of `{job.prompt}` is not finite in {self._config.train.precision}. "
                "Set train.precision to bf16 or fp32, or try an earlier checkpoint."
            )
        (image,) = self._pipeline.numpy_to_pil(pixels)
        notes, png = PngInfo(), io.BytesIO()
        notes.add_text("prompt", job.prompt)
        notes.add_text("seed", str(job.seed))
        image.save(png, "PNG", pnginfo=notes)
        return png.getvalue()


def generate_all(
    control: ControlPlane, generator: ImageGenerator, jobs: list[Job], generators: int, folder: Location
) -> None:
    """In rounds of one image for each painter, which is a rank or the whole team."""
    with activity.phase("sampling", len(jobs)) as phase:
        for start in range(0, len(jobs), generators):
            round_jobs, own = jobs[start : start + generators], control.rank % generators
            png = generator.generate(round_jobs[own]) if own < len(round_jobs) else b""
            for job, image in zip(round_jobs, control.gather(png if control.rank < generators else b""), strict=False):
                (folder / job.file).write(image)
            phase.advance(len(round_jobs))


def _show_life(*_: object) -> dict[str, Any]:
    activity.current().advance(0)
    return {}
