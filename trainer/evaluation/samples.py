"""Samples during training, drawn by the stock pipeline around the model as it is being trained."""

import logging
from functools import partial
from typing import Any

from trainer import activity
from trainer.cache.reader import CacheReader
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.memory import explaining_lack_of_memory, release_memory
from trainer.families import Family
from trainer.report.recorder import Recorder
from trainer.results import SampledImage
from trainer.sampling.generator import WAYS_TO_SAVE, ImageGenerator, NotFinite
from trainer.sampling.jobs import Job, plan_jobs
from trainer.training.callbacks import EvalContext
from trainer.training.captions import TrainedCaptions
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)


class SampleCallback:
    def __init__(
        self, plan: RunPlan, family: Family, control: ControlPlane, reader: CacheReader, recorder: Recorder | None
    ) -> None:
        config = plan.config
        self._sample, self._control, self._recorder = config.sample, control, recorder
        self._generator, self._jobs = ImageGenerator(config, family, control.device), plan_jobs(config)
        # Sharded ranks must all run the denoiser equally often, so one that has no image draws the last again.
        starts = range(control.rank, len(self._jobs) + -len(self._jobs) % control.size, control.size)
        self._own = [self._jobs[min(number, len(self._jobs) - 1)] for number in starts]
        if not config.lora.text_encoder:
            self._fetch_texts(family, reader)

    def take(self, step: int, context: EvalContext) -> None:
        pngs: list[bytes] = []
        remedies = (*WAYS_TO_SAVE, "sample.every=null, and `steadytune sample` afterwards")
        with explaining_lack_of_memory(remedies), activity.phase("sampling", len(self._own)) as phase:
            with self._generator.borrowing(_Borrowed(context)):
                for job in self._own:
                    if isinstance(captions := context.loader.captions, TrainedCaptions):
                        self._encode(job.prompt, context, captions)
                    pngs += self._control.gather(self._generate(job))
                    phase.advance()
            release_memory()
            if self._recorder:
                drawn = zip(self._jobs, pngs, strict=False)
                self._recorder.samples(step, {SampledImage(*job): png for job, png in drawn if png})
            self._control.barrier()

    def _fetch_texts(self, family: Family, reader: CacheReader) -> None:
        prompts, negative = {job.prompt for job in self._own}, self._sample.negative_prompt
        rows = {text: reader.prompt(text) for text in {*prompts, negative} if text is not None}
        texts = {text: family.stack_text([row]) for text, row in rows.items() if row}
        if len(texts) < len(rows):
            log.warning("The cache lacks these sample prompts, so the text encoders are loaded once to encode them.")
            self._generator.encode(prompts)
        else:
            self._generator.use(
                texts, family.stack_text([reader.unconditional()]) if negative is None else texts[negative]
            )

    def _encode(self, prompt: str, context: EvalContext, captions: TrainedCaptions) -> None:
        negative = self._sample.negative_prompt
        away = captions.unconditional if negative is None else partial(captions.encode, [negative])
        self._generator.use({prompt: context.ask(partial(captions.encode, [prompt]))}, context.ask(away))

    def _generate(self, job: Job) -> bytes:
        try:
            return self._generator.generate(job)
        except NotFinite as error:
            log.warning("%s", error)
            return b""


class _Borrowed:
    """To the pipeline, the denoiser. Its calls go through the strategy, and only they are under autocast."""

    def __init__(self, context: EvalContext) -> None:
        self._context, self.dtype, self.device = context, context.engine.dtype, context.engine.group.control.device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._context.ask(partial(self._context.networks.denoiser, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context.networks.denoiser, name)
