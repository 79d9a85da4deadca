"""Jobs that are not trained here. Importing one as a plain job would train something else, so it is refused.

Each trainer's `tables.py` lists the keys that ask for such a job. To support a job, remove its rows and convert them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from trainer.base.errors import UsageError
from trainer.commands.importing.keys import Key, Table, is_among


class Job(StrEnum):
    IMAGE_ADAPTER = "an image adapter other than a full ControlNet that is trained alone"
    CONTROLNET_FAMILY = "a ControlNet for a model other than SD or SDXL or plain FLUX.1"
    IMAGE_CHANNELS = "a model that takes an image through further input channels"
    GENERATED_REFERENCES = "generating references or control images"
    RANDOM_REFERENCES = "drawing references at random from the images"
    UNUSED_REFERENCES = "references or control images for a model that does not edit"
    SURPLUS_REFERENCES = "more references than the model takes"
    UNPAIRED_EDITING = "training an editing model without references"
    INPAINTING = "inpainting"
    VIDEO = "video or audio training"
    SLIDER = "a slider"
    TEXTUAL_INVERSION = "textual inversion"
    TEXT_ENCODER_ALONE = "training without the denoiser"
    VAE = "training a VAE"
    FLOW_UNET = "flow matching with SD or SDXL"
    DISTILLATION = "distillation"
    FAMILY = "a model family whose configs are not converted"
    OTHER = "a job other than fine-tuning"


@dataclass(frozen=True)
class Refusal:
    job: Job
    keys: str
    """Space-separated patterns of key names."""
    value: str | None = None
    """A regular expression to look for in the key's value, in any case. Without it, any value that is on counts."""
    advice: str = ""

    def applies_to(self, name: str, key: Key) -> bool:
        if key.value in (None, "") or not is_among(name, self.keys):
            return False
        return (
            not key.is_off
            if self.value is None
            else bool(re.search(self.value, str(key.value), re.IGNORECASE | re.ASCII))
        )


OFF = r"^(false|no|off|0)$"
NEGATIVE = r"^-"

# No other key of a config tells these models from those that we train.
_MODEL_NAMES = (
    (Job.INPAINTING, r"inpaint|flux.{0,3}fill"),
    (Job.IMAGE_CHANNELS, r"pix2pix|flux.{0,3}(canny|depth)"),
    (Job.VIDEO, r"\bwan.?2|hunyuan.?video"),
    (Job.FAMILY, r"\bflex\.[12]|\bchroma(1|.unlocked)|\blumina.?(image|2)|stable.cascade|xl.refiner"),
)
EDITING_NAMES = ((Job.UNPAIRED_EDITING, r"kontext|image.?edit"),)
"""The models that are refused unless the rest of the config asks for editing."""


def by_model_name(keys: str, names: Iterable[tuple[Job, str]] = _MODEL_NAMES) -> list[Refusal]:
    """The refusals for a model's path, of which only the last part counts."""
    advice = "If the model's name misleads, import without it, and set model.path afterwards."
    return [Refusal(job, keys, rf"(?:{name})[^/\\]{{0,255}}[/\\]?$", advice) for job, name in names]


def other_than(names: Iterable[str]) -> str:
    return rf"^(?!({'|'.join(map(re.escape, names))})(:|\Z))"  # ai-toolkit puts a variant after a colon


def refuse_unsupported(table: Table, refusals: Iterable[Refusal]) -> None:
    for refusal in refusals:
        for name, key in table.keys.items():
            if refusal.applies_to(name, key):
                raise unsupported(table, key, refusal.job, refusal.advice)


def unsupported(table: Table, key: Key, job: Job, advice: str = "") -> UsageError:
    is_word = re.fullmatch(r"[\w.:+/-]{1,60}", str(key.value))  # anything else might hold a secret
    setting = f"{key.name} ({key.value})" if is_word else key.name
    which = "whose configs are not converted" if job is Job.VIDEO else "which SteadyTune does not offer"
    advice = advice or "For Wan, start from a shipped config: see docs/video.md." * (job is Job.VIDEO)
    problem = f"{table.file}: {setting} asks for {job}, {which}. Nothing was written."
    return UsageError(f"{problem} {advice}".strip())
