"""Generating images and clips with the stock pipeline and the trained weights."""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from diffusers.utils import numpy_to_pil
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import nn

from trainer.base import activity
from trainer.base.devices import CPU, release_memory
from trainer.base.errors import RunError, UsageError
from trainer.base.text import count
from trainer.cache.plan.prompts import PromptReferences
from trainer.cache.plan.samples import FieldValues
from trainer.cluster.control_plane import ControlPlane
from trainer.config import Config
from trainer.data.clips.mp4 import encode_mp4
from trainer.families.base import Family, ImageRequest
from trainer.families.inputs import DTYPES, Rows, map_tensors
from trainer.families.inputs.references import Condition
from trainer.families.lora import Dora, peft_layout
from trainer.methods.lora.lokr import lokr_settings
from trainer.model.quantisation import compress_frozen_layers, leave_on_host
from trainer.model.sample_size import sample_frames, sample_size
from trainer.model.trained import Trained
from trainer.parallel.engines.base import kept_in_fp32
from trainer.parallel.mesh import Mesh
from trainer.sampling.jobs import Job
from trainer.sampling.schedulers import create_scheduler
from trainer.storage import Location, write_beside

log = logging.getLogger(__name__)


WAYS_TO_SAVE = ("train.precision=bf16", "train.quantise=int8, for a LoRA", "a smaller sample.height and sample.width")


class NotFinite(RunError):
    pass


class ImageGenerator:
    """Generates images. The text encoders are freed before the denoiser loads, so the device never holds both."""

    def __init__(self, config: Config, family: Family, device: torch.device) -> None:
        self._config, self._family, self._device = config, family, device
        self._dtype = DTYPES[config.train.precision]
        sample, self._references = config.sample, PromptReferences(config)
        self._frames = sample_frames(config, family)
        sample_size(config, family)  # which refuses sides that do not suit the model
        self.split: Callable[[Any], None] = lambda denoiser: None
        """Spreads a denoiser that this loads over the ranks, before it goes to the device."""
        if sample.negative_prompt is not None and not family.takes_negative_prompt:
            raise UsageError(f"This {family.name} model is distilled, and takes no negative prompt.")
        self.texts: dict[FieldValues, Rows] = {}
        """The encoded prompts and negative prompts."""
        self._options: dict[str, Any] = {}
        if sample.scheduler or sample.karras_sigmas:
            create_scheduler(sample, family)  # which refuses one that does not suit the model

    def prompts_of(self, job: Job) -> list[FieldValues]:
        """The job's prompt and negative prompt, as the text encoder gets them. None is the unconditional embedding."""
        text, prompts = self._family.text, (job.prompt, self._config.sample.negative_prompt)
        return [self._references.entry(text, prompt, job.references) for prompt in prompts] if text else []

    def read_references(self, jobs: Iterable[Job]) -> None:
        """Read and keep the jobs' references. Raises for any that cannot be used."""
        for job in {job.references: job for job in jobs}.values():
            self._size_and_references(job)

    def _size_and_references(self, job: Job) -> tuple[tuple[int, int], list[Image.Image]]:
        """The height and width of the job's image, and its references at the sizes that training would give them."""
        config, kind, references = self._config, self._family.prompt_reference, self._references
        if not (kind and job.references):
            return sample_size(config, self._family), []
        _, first = references.scan(job.references[0])
        size = sample_size(config, self._family, first.width / first.height)
        crops = [references.crop(kind, path, size if isinstance(kind, Condition) else None) for path in job.references]
        return size, list(map(references.render, crops))

    @torch.no_grad()
    def encode(self, jobs: Iterable[Job], trained: Trained | None = None) -> None:
        """Fill `texts`, one prompt at a time, so that an image does not depend on which others its rank generates."""
        family, text = self._family, self._family.text
        if text is None:
            return
        pipeline = text.load(DTYPES[text.precisions(self._config.cache).encoder], CPU)
        for name in family.components.text_encoders:
            (trained or Trained()).merged_into(getattr(pipeline, name), family, name)
        text.place(pipeline, self._device)
        prompts = dict.fromkeys(prompt for job in jobs for prompt in self.prompts_of(job))
        with activity.phase("encoding prompts", len(prompts)) as phase:
            for prompt in prompts:
                references = ([self._references.render(crop)] for crop in prompt.crops)
                self.texts[prompt] = map_tensors(text.encode(pipeline, [prompt.caption], *references), torch.Tensor.cpu)
                phase.advance()
        if cut := sum(text.is_truncated(pipeline, prompt.caption) for prompt in prompts if prompt.caption):
            log.warning("The text encoder reads only the start of %s.", count(cut, "over-long prompt"))
        del pipeline
        release_memory()

    @contextmanager
    def borrowing(self, networks: Mapping[str, Any]) -> Iterator[None]:
        """Use networks that are loaded already. The VAE is on the device only inside the block."""
        self._assemble(networks)
        try:
            yield
        finally:
            del self._pipeline

    def load(self, trained: Trained) -> None:
        """Load the networks with the trained weights."""
        family = self._family
        self._assemble(networks := {name: family.components.load(name, self._dtype) for name in family.networks})
        self._networks, denoiser = networks, networks[family.denoiser]
        self.apply(trained)
        self.split(denoiser)
        if not any(isinstance(adapter, Dora) for adapter in trained.lora.values()):  # which reads the frozen weights
            blocks = family.repeated_blocks(denoiser.requires_grad_(False))
            compress_frozen_layers(blocks, self._config.train, self._device, self._dtype)
        for network in networks.values():
            network.to(self._device)

    @torch.no_grad()
    def apply(self, trained: Trained) -> None:
        """Put these adapters in place of any earlier ones. Whole weights overwrite the loaded ones for good."""
        family, denoiser = self._family, self._networks[self._family.denoiser]
        with activity.phase("loading the checkpoint"):
            if vars(denoiser).get("peft_config"):
                denoiser.unload_lora()
            state = self._networks[family.networks[0]].state_dict()
            for name, tensor in trained.replacements(state):
                state[name].copy_(tensor)
            adapters = trained.adapters_of(family, family.denoiser)
            if tensors := peft_layout(family.lora.without_loha(adapters), f"{family.denoiser}."):
                options = {"metadata": settings} if (settings := lokr_settings(family, adapters)) else {}
                family.lora.load_into({family.denoiser: denoiser}, tensors, is_lokr=bool(settings), **options)
        self._options = {"controlnet_conditioning_scale": float(trained.strength)} if len(self._networks) > 1 else {}

    def _assemble(self, networks: Mapping[str, Any]) -> None:
        family, components = self._family, self._family.components
        parts = {name: components.load(name, self._dtype) for name in family.sampling_components}
        parts = {name: part.to(self._device) if isinstance(part, nn.Module) else part for name, part in parts.items()}
        if family.other_expert:
            parts[family.other_expert] = self._load_other_expert(family.other_expert)
        parts |= {**networks, "scheduler": create_scheduler(self._config.sample, family)}
        self._pipeline = components.assemble({family.files.stored_name(name): part for name, part in parts.items()})
        self._pipeline.set_progress_bar_config(disable=True)

    def _load_other_expert(self, name: str) -> Any:
        """Its blocks' weights stay on the host, so that the device need not hold two models."""
        family = self._family
        expert = family.components.load(
            name, family.files.stored_dtype(name)
        )  # any other would be a copy for each rank
        self.split(expert)
        leave_on_host(family.repeated_blocks(expert), self._config.train.quantise, self._device, self._dtype)
        in_fp32 = kept_in_fp32(expert)
        for parameter in expert.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter in in_fp32 else self._dtype)
        return expert.to(self._device)

    @property
    def scheduler(self) -> Any:
        return self._pipeline.scheduler

    def generate(self, job: Job) -> bytes:
        """A PNG or an MP4 that holds its prompt and seed."""
        pixels = self._family.generate(self._pipeline, self._request(job), **self._options)
        if not np.isfinite(pixels).all():
            raise NotFinite(
                f"The image of `{job.prompt}` is not finite in {self._config.train.precision}. "
                "Set train.precision to bf16 or fp32, or try an earlier checkpoint."
            )
        frames, notes = numpy_to_pil(pixels), {"prompt": job.prompt, "seed": str(job.seed)}
        if clips := len(frames) > 1 and self._family.clips:
            return encode_mp4(frames, self._config.data.fps or clips.fps, notes)
        text, png = PngInfo(), io.BytesIO()
        for key, value in notes.items():
            text.add_text(key, value)
        frames[0].save(png, "PNG", pnginfo=text)
        return png.getvalue()

    def denoise(self, job: Job) -> None:
        """Take part in a sample that another rank decodes."""
        self._family.generate(self._pipeline, self._request(job), output_type="latent")

    def _request(self, job: Job) -> ImageRequest:
        sample, ((height, width), references) = self._config.sample, self._size_and_references(job)
        encoded = [self.texts[prompt] for prompt in self.prompts_of(job)] or [{}, {}]
        text, negative = map_tensors(encoded, lambda tensor: tensor.to(self._device, self._dtype))
        noise = torch.Generator().manual_seed(job.seed % 2**63)  # on the CPU, so that every device starts alike
        steps, guidance = sample.steps, sample.guidance
        if few := self._family.distilled:
            steps, guidance = steps or few.steps, few.guidance if guidance is None else guidance
        return ImageRequest(text, negative, height, width, steps, guidance, noise, references, self._frames)


def generate_all(
    control: ControlPlane, mesh: Mesh, generator: ImageGenerator, jobs: list[Job], folder: Location
) -> list[Job]:
    """Generate in rounds of one image for each data-parallel rank. Rank 0 writes them, and names their files."""
    names = []
    with activity.phase("sampling", len(jobs)) as phase:
        for start in range(0, len(jobs), mesh.dp_size):
            round_jobs = jobs[start : start + mesh.dp_size]
            make = generator.denoise if mesh.context_rank else generator.generate
            file = make(round_jobs[mesh.dp_rank]) if mesh.dp_rank < len(round_jobs) else None
            for job, image in zip(round_jobs, control.gather(file or b"")[:: mesh.context], strict=False):
                names.append(write_beside(folder, job.file, image))
            phase.advance(len(round_jobs))
    return [job._replace(file=name) for job, name in zip(jobs, control.on_rank0(lambda: names, list[str]), strict=True)]
