"""What users are told about a distilled model."""

import logging

from trainer.config import Config
from trainer.families import Family

log = logging.getLogger(__name__)


def announce_distillation(config: Config, family: Family, *, trains: bool) -> None:
    if not (few := family.distilled):
        return
    sample, is_guess = config.sample, config.model.distilled == "auto"
    found = f"The model counts as distilled, since {family.sign_of_distillation}."
    sampled = f"Samples default to {few}." + " If it is not distilled, set model.distilled to false." * is_guess
    if trains and not config.model.training_adapter:
        example = f", such as {few.training_adapter}" if few.training_adapter else ""
        log.warning(
            "%s Training wears the distillation off, which blurs images of few steps. Set model.training_adapter%s, "
            "or train on the model that it was distilled from. %s",
            *(found, example, sampled),
        )
    else:
        log.info("%s %s", found, sampled)
    if sample.negative_prompt is not None and sample.guidance is None and family.takes_negative_prompt:
        log.warning("sample.negative_prompt does nothing without guidance. Remove it, or set sample.guidance.")
