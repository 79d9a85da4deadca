"""The variants of a caption. They depend on its text alone, so every machine makes the same ones."""

import re
from functools import partial
from itertools import chain

from trainer.base.digests import digest_values
from trainer.config.prompts import TRIGGER_PLACEHOLDER
from trainer.config.schema import CaptionsConfig
from trainer.data.captions import check_caption_size, clean_caption


def caption_variants(caption: str, config: CaptionsConfig, *, is_regularisation: bool) -> tuple[str, ...]:
    """A caption's variants, which are sampled uniformly and so may repeat. Each line is a separate caption.

    Raises ValueError if the settings make one longer than a caption may be.
    """
    count = config.variants if config.shuffle_tags or config.tag_dropout else 0
    trigger = None if is_regularisation else config.trigger
    fill_in = partial(_fill_in_trigger, config=config, is_regularisation=is_regularisation)
    prefix, suffix = fill_in(config.prefix or ""), fill_in(config.suffix or "")
    has_trigger_around = (prefix, suffix) != (config.prefix or "", config.suffix or "")
    texts = []
    for line in fill_in(caption).split("\n"):
        is_divided = bool(config.keep_separator and config.keep_separator in line)
        for varied in [_vary_tags(line, number, config, trigger) for number in range(count or is_divided)] or [line]:
            varied = _replaced(varied, config.replace)
            prepended = [trigger] if trigger and not (has_trigger_around or mentions(varied, trigger)) else []
            texts.append(", ".join(filter(None, (prefix, *prepended, varied, suffix))))
            check_caption_size(len(texts[-1]))
    is_decorated = config.prefix or config.suffix or config.trigger or config.replace
    return tuple(clean_caption(text) or "" for text in texts) if is_decorated else tuple(texts)


def _fill_in_trigger(text: str, config: CaptionsConfig, *, is_regularisation: bool) -> str:
    """Put the trigger in place of `[trigger]`. A class image has no trigger, so its placeholder is removed."""
    if "[" not in text:
        return text

    def replacement(placeholder: re.Match[str]) -> str:
        if is_regularisation:
            return ""
        return config.replace.get(placeholder[0], config.trigger or placeholder[0])

    filled = TRIGGER_PLACEHOLDER.sub(replacement, text)
    if filled == text:
        return text
    return "\n".join(map(_tidied, filled.split("\n")))


def _tidied(line: str) -> str:
    """The line without the spaces and commas that a removed word has left."""
    return ", ".join(filter(None, (" ".join(tag.split()) for tag in re.split(r",(?=\s|$)", line))))


def _vary_tags(caption: str, number: int, config: CaptionsConfig, trigger: str | None) -> str:
    def chance(purpose: str, position: int) -> float:
        return int(digest_values(purpose, caption, number, position)[:12], 16) / 16**12

    parts = caption.split(config.keep_separator) if config.keep_separator else [caption]
    groups = [[tag for tag in map(str.strip, part.split(",")) if tag] for part in parts]
    tags, tail = list(chain(*groups[:2])), groups[2:]
    leading = len(groups[0]) if len(groups) > 1 else config.keep_tags
    kept = [at for at, tag in enumerate(tags) if at < leading or (trigger and mentions(tag, trigger))]
    free = [at for at in range(len(tags)) if at not in kept and chance("dropout", at) >= config.tag_dropout]
    if config.shuffle_tags:
        free.sort(key=lambda at: chance("order", at))
    return ", ".join(chain((tags[at] for at in kept + free), *tail))


def _replaced(caption: str, replacements: dict[str, str]) -> str:
    pattern = "|".join(map(re.escape, replacements))
    return re.sub(pattern, lambda match: replacements[match[0]], caption) if pattern else caption


def mentions(caption: str, words: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", caption, re.IGNORECASE) is not None
