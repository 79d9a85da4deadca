"""The settings of a run that has begun: those of its checkpoint, except where the user asks for others.

A user asks by setting a key, by no longer setting it, by editing a shipped config, or by naming another one. An
upgrade that changes a default or a shipped config is not such a request.
"""

import logging
import re
from typing import Any, NamedTuple

from trainer.checkpoint.format import Choices, Provenance
from trainer.config import Config, plain_config, with_values
from trainer.config.origins import settings_of
from trainer.config.schema import PairConfig, ShippedValues

log = logging.getLogger(__name__)

_LENGTH = ("train.steps", "train.epochs", "train.min_steps", "train.max_steps")
_OPEN: tuple[object, ...] = (None, "auto", [])  # values that a run fills in, so that keeping its own is no news

_DEFINES_THE_DATA = re.compile(
    r"data\.(?!max_skipped$|sources$).*"
    r"|captions\.(?!dropout$).*"
    r"|cache\.(dtype|vae_dtype|text_encoder_dtype|vae_tile)"
    r"|model\.(vae|text_encoders|clip_skip|max_tokens|reference_resolution|image_to_video)"
)
"""The keys that decide which samples the files give."""

_ADDS_TO_THE_CACHE = re.compile(
    r"sample\.(prompts|references|pairs|from_data|negative_prompt|every)|cache\.captions|validation\.split"
)
"""The keys that leave the samples as they are, but need further entries or tables beside them."""

_SHAPES_A_STEP = re.compile(
    r"seed|method|captions\.dropout|ema\.decay|distributed\.gradient_dtype"
    r"|(lora|controlnet|timesteps|optimizer)\..*"
    r"|loss\.(?!plugin$|options$).*"  # a plug-in's options are stored without their secrets
    r"|model\.(prediction_type|zero_terminal_snr|guidance|expert|training_adapter)"
    r"|train\.(batch_size|global_batch_size|max_grad_norm|token_routing.*|quantise|stochastic_rounding)"
    r"|validation\.(split|max_images|levels)"
)
"""The other keys that a run keeps. Those that suit it to a machine, such as the precision, follow the machine."""


def choices_in(config: Config, loaded: ShippedValues) -> Choices:
    """What a checkpoint records of the config. `loaded` is what shipped configs gave it when it was loaded."""
    given = settings_of(config, only_set=True)
    shipped = [key for key, value in loaded.values.items() if key in given and given[key] == value]
    return Choices(
        own_keys=sorted(given.keys() - shipped),
        shipped_keys=sorted(shipped),
        shipped_configs=loaded.names,
        length={key: given[key] for key in _LENGTH if given.get(key)},
    )


class Start(NamedTuple):
    """One start of a run: the user's choices, and the record of the checkpoint that it will go on from, if any."""

    choices: Choices
    begun: Provenance | None

    @property
    def asked_keys(self) -> set[str]:
        """The keys that follow this start's config."""
        now = self.choices
        then = self.begun.choices if self.begun else None
        if then is None:
            return set(now.own_keys)
        keys = {*now.own_keys, *then.own_keys}
        if now.shipped_configs != then.shipped_configs:
            keys |= {*now.shipped_keys, *then.shipped_keys}
        return keys

    def length(self, steps_by_config: int, *, has_other_data: bool) -> int:
        """The run's last step. Further images may lengthen a run that counts in epochs. Only the user shortens it."""
        if not self.begun:
            return steps_by_config
        recorded: int = self.begun.config["train"]["steps"]
        follows_the_data = has_other_data and "train.epochs" in self.choices.length
        then = self.begun.choices
        # Format 1 did not record the epochs. There, other data is taken to be the cause of another length.
        is_asked = then.length != self.choices.length if then else not follows_the_data
        if is_asked and not self.asked_keys.isdisjoint(_LENGTH):
            return steps_by_config
        return max(recorded, steps_by_config) if follows_the_data else recorded

    def kept_settings(self, config: Config) -> dict[str, Any]:
        """The checkpoint's values, by key, where the config has others that the user has not asked for."""
        if not self.begun:
            return {}
        now = settings_of(config)
        asked = self.asked_keys
        if now["train.global_batch_size"] is None:  # `choose_global_batch_size` keeps it, whatever the launcher says
            asked.add("train.global_batch_size")
        return {
            key: value
            for key, value in settings_of(self.begun.parsed_config()).items()
            if (_SHAPES_A_STEP.fullmatch(key) or _DEFINES_THE_DATA.fullmatch(key))
            and key not in asked
            and now.get(key, value) != value
        }

    def keep_settings(self, config: Config) -> Config:
        kept = self.kept_settings(config)
        now = settings_of(config)
        told = [f"{key} {value} (not {now[key]})" for key, value in kept.items() if now[key] not in _OPEN]
        if told:
            log.info("This run keeps the settings that it began with: %s. --set changes them.", ", ".join(told))
        if self.begun:
            kept["model.revision"] = self.begun.revision_of(config.model)
        return with_values(config, kept, "With the settings that its run began with, the config")

    def examples(self, config: Config) -> list[PairConfig]:
        """The prompts that `sample.from_data` chose when the run began, as far as their references are still there."""
        if not (self.begun and config.sample.needs_examples) or "sample.pairs" in self.asked_keys:
            return []
        then = self.begun.parsed_config().sample
        if then.from_data != config.sample.from_data:
            return []
        return [pair for pair in then.pairs if all(config.locate(path).info() for path in pair.references)]

    def changes_to_the_data(self, config: Config) -> list[str]:
        """The user's changes that may give other samples, such as `data.flip was False, and is now True`."""
        changes = self._changes(config, _DEFINES_THE_DATA)
        before = len(self.begun.config["data"]["sources"]) if self.begun else 0
        after = len(config.data.sources)
        if before and after and before != after:
            changes.insert(0, f"data.sources had {before} entries, and now has {after}")
        return changes

    def adds_to_the_cache(self, config: Config) -> bool:
        return bool(self._changes(config, _ADDS_TO_THE_CACHE))

    def _changes(self, config: Config, pattern: re.Pattern[str]) -> list[str]:
        if not self.begun:
            return []
        then = self.begun.parsed_config()
        before = settings_of(then)
        after = settings_of(Config.model_validate(plain_config(config)))  # as it would be stored
        keys = sorted(filter(pattern.fullmatch, self.asked_keys))
        if not (then.data.sources and config.data.sources):  # a host that only trains need not name the sources
            keys = [key for key in keys if not key.startswith("data.sources")]
        return [
            f"{key} was {before.get(key)}, and is now {after.get(key)}"
            for key in keys
            if before.get(key) != after.get(key)
        ]
