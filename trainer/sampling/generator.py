"""Generating images with the stock pipeline and the trained weights."""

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
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config
from trainer.devices import CPU, release_memory
from trainer.errors import RunError, UsageError
from trainer.families.base import Family, ImageRequest
from trainer.families.inputs import DTYPES, Rows, map_tensors
from trainer.families.lora import Dora, peft_layout
from trainer.model.lokr import lokr_settings
from trainer.model.quantisation import compress_frozen_layers
from trainer.model.sample_size import sample_size
from trainer.model.trained import Trained
from trainer.parallel.mesh import Mesh
from trainer.sampling.jobs import Job
from trainer.storage import Location
from trainer.text import count

log = logging.getLogger(__name__)


WAYS_TO_SAVE = ("train.precision=bf16", "train.quantise=int8, for a LoRA", "a smaller sample.height and sample.width")


class NotFinite(RunError):
    pass


class ImageGenerator:
    """Generates images. The text encoders are freed before the denoiser loads, so the device never holds both."""

    def __init__(self, config: Config, family: Family, device: torch.device) -> None:
        self._config, self._family, self._device = config, family, device
        self._dtype = DTYPES[config.train.precision]
        sample, self._size = config.sample, sample_size(config, family)
        self.image_tokens = math.prod(self._size) // family.latent.side_multiple**2
        if sample.negative_prompt is not None and not family.takes_negative_prompt:
            raise UsageError(f"This {family.name} model is distilled, and takes no negative prompt.")
        self.texts: dict[str | None, Rows] = {}
        """The encoded prompts and negative prompt. None is the unconditional embedding."""

    @torch.no_grad()
    def encode(self, prompts: Collection[str], trained: Trained | None = None) -> None:
        """Fill `texts`, one prompt at a time, so that an image does not depend on which others its rank generates."""
        family, text = self._family, self._family.text
        if text is None:
            return
        pipeline = text.load(DTYPES[text.precisions(self._config.cache).encoder], CPU)
        for name in family.components.text_encoders:
            (trained or Trained()).merged_into(getattr(pipeline, name), family, name)
        text.place(pipeline, self._device)
        with activity.phase("encoding prompts", len(prompts) + 1) as phase:
            for prompt in (self._config.sample.negative_prompt, *prompts):
                self.texts[prompt] = map_tensors(text.encode(pipeline, [prompt]), torch.Tensor.cpu)
                phase.advance()
        if cut := sum(text.is_truncated(pipeline, prompt) for prompt in prompts):
            log.warning("The text encoder reads only the start of %s.", count(cut, "over-long prompt"))
        del pipeline
        release_memory()

    @contextmanager
    def borrowing(self, denoiser: Any) -> Iterator[None]:
        """Use a denoiser that is loaded already. The VAE is on the device only inside the block."""
        self._assemble(denoiser)
        try:
            yield
        finally:
            del self._pipeline

    @torch.no_grad()
    def load(self, trained: Trained) -> Any:
        """Load the denoiser with the trained weights, and return it."""
        family = self._family
        self._assemble(denoiser := family.components.load(family.denoiser, self._dtype))
        with activity.phase("loading the checkpoint"):
            state = denoiser.state_dict()
            for name, tensor in trained.replacements(state):
                state[name].copy_(tensor)
            adapters = trained.adapters_of(family, family.denoiser)
            tensors = peft_layout(adapters, f"{family.denoiser}.")
            if tensors:
                options = {"metadata": settings} if (settings := lokr_settings(family, trained.lora)) else {}
                family.lora.load_into({family.denoiser: denoiser}, tensors, is_lokr=bool(settings), **options)
            if not any(isinstance(adapter, Dora) for adapter in adapters.values()):  # which reads the frozen weights
                blocks = family.repeated_blocks(denoiser.requires_grad_(False))
                compress_frozen_layers(blocks, self._config.train, self._device, self._dtype)
        return denoiser.to(self._device)

    def _assemble(self, denoiser: Any) -> None:
        components = self._family.components
        parts = {name: components.load(name, self._dtype).to(self._device) for name in self._family.latent.encoders}
        scheduler, few = components.load_scheduler(), self._family.distilled
        if few and few.timestep_spacing:
            scheduler = scheduler.from_config(scheduler.config, timestep_spacing=few.timestep_spacing)
        parts |= {components.denoiser: denoiser, "scheduler": scheduler}
        self._pipeline = components.assemble(parts)
        self._pipeline.set_progress_bar_config(disable=True)

    def generate(self, job: Job) -> bytes:
        """A PNG that holds its prompt and seed."""
        sample, (height, width) = self._config.sample, self._size
        text, negative = (
            map_tensors(self.texts.get(prompt, {}), lambda tensor: tensor.to(self._device, self._dtype))
            for prompt in (job.prompt, sample.negative_prompt)
        )
        noise = torch.Generator().manual_seed(job.seed % 2**63)  # on the CPU, so that every device starts alike
        steps, guidance = sample.steps, sample.guidance
        if few := self._family.distilled:
            steps, guidance = steps or few.steps, few.guidance if guidance is None else guidance
        request = ImageRequest(text, negative, height, width, steps, guidance, noise)
        pixels = self._family.generate(self._pipeline, request)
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
    control: ControlPlane, mesh: Mesh, generator: ImageGenerator, jobs: list[Job], folder: Location
) -> None:
    """Generate in rounds of one image for each data-parallel rank. Rank 0 writes them."""
    with activity.phase("sampling", len(jobs)) as phase:
        for start in range(0, len(jobs), mesh.dp_size):
            round_jobs = jobs[start : start + mesh.dp_size]
            png = generator.generate(round_jobs[mesh.dp_rank]) if mesh.dp_rank < len(round_jobs) else b""
            for job, image in zip(round_jobs, control.gather(png)[:: mesh.context], strict=False):
                (folder / job.file).write(image)
            phase.advance(len(round_jobs))
