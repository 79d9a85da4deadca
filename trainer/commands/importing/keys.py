"""The keys of another trainer's config, in their sections.

Every key ends up with one of three fates. It is *carried* if it has set keys of ours, *lost* if it was dropped or only
approximated, so that results may differ, and *needless* if it would change nothing here. Being lost outweighs being
carried, which outweighs being needless. So a rule may call `ignore` on a key that another rule goes on to carry.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.files import REPEATED
from trainer.storage import without_secrets

Spellings = str | tuple[str, ...]
"""A key's name, or several names for one setting, of which the first that the file gives is used."""

OVERRULED = "overruled by another key"
_OFF = "off, or without effect at this value"

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST_NUMBER = 1e19  # above any seed, and small enough for all arithmetic
_MAX_SECTIONS = 2000
_TYPES_IN_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    list: "a list",
    dict: "a section of keys",
}


@dataclass(eq=False)
class ForeignKey:
    """One key of the other trainer, and its fate. A reason never quotes the value, which might be a secret."""

    name: str
    """The name in the report, with its sections: `datasets.0.resolution`."""
    value: Any
    is_given: bool = True
    """Whether the file sets the key. If not, the value is the other trainer's default."""
    carried_to: list[str] = field(default_factory=list)
    """The keys of our config that this one has set."""
    why_lost: str | None = None
    why_needless: str | None = None

    @property
    def is_off(self) -> bool:
        """Whether the value is false, 0 or empty, also if it is written as text such as `"no"`."""
        return not _meaning(self.value)

    def lose(self, reason: str) -> None:
        """Report the key as not carried, or only in part. The first reason stays."""
        self.why_lost = self.why_lost or reason

    def ignore(self, reason: str = "without effect, given the other settings") -> None:
        """Report the key as not needed, unless it ends up carried or lost. The first reason stays."""
        self.why_needless = self.why_needless or reason


@dataclass(frozen=True)
class KeyReasons:
    """The fates of the keys that no rule has settled. Each reason maps to patterns of names, separated by spaces."""

    needless: Mapping[str, str]
    lost: Mapping[str, str]
    neutral: Mapping[str, tuple[object, ...]]
    """By a key's name, the values besides false, 0 and nothing at which that key has no effect."""

    def settle(self, name: str, key: ForeignKey) -> None:
        if name.endswith(REPEATED):
            key.ignore(OVERRULED)
        elif reason := _reason_for(name, self.needless):
            key.ignore(reason)
        elif key.is_off or _meaning(key.value) in self.neutral.get(name, ()):
            key.ignore(_OFF)
        else:
            key.lose(_reason_for(name, self.lost) or "no counterpart here")


class KeySection:
    """One section of another trainer's file. One below it is opened on demand, and reported in its key's place."""

    def __init__(
        self, file: Path, prefix: str, values: object, reasons: KeyReasons, opened: list["KeySection"]
    ) -> None:
        """`prefix` begins each key's name in the report. This section joins `opened`, the list of all the import's."""
        if not isinstance(values, dict):
            raise UsageError(f"{file}: {prefix.rstrip('.') or 'the top level'} should be a section of keys.")
        if len(opened) >= _MAX_SECTIONS:
            raise UsageError(f"{file} has more than {_MAX_SECTIONS:,} sections.")
        self.file = file
        self.prefix = prefix
        self.keys = {name: ForeignKey(prefix + name, value) for name, value in values.items()}
        self._reasons = reasons
        self._opened = opened
        self._replaced_keys: list[ForeignKey] = []
        self._subsections: dict[str, KeySection] = {}
        opened.append(self)

    def add(self, name: str, value: object) -> None:
        """Add a key. If it is set more than once, the last value wins, as in kohya and SimpleTuner."""
        if earlier := self.keys.get(name):
            self._replaced_keys.append(ForeignKey(earlier.name + REPEATED, None, why_needless=OVERRULED))
        self.keys[name] = ForeignKey(self.prefix + name, value)

    def has(self, name: str) -> bool:
        """Whether the file gives the key a value. An empty text and `None` count as none."""
        key = self.keys.get(name)
        return key is not None and key.is_given and key.value not in (None, "", "None")

    def get(self, spellings: Spellings, value_type: type = object, default: object = None) -> ForeignKey:
        """The key, with its value converted, or with the other trainer's `default` if the file gives none.

        As on a command line, `"1e-4"` is a number and `"true"` is true. A `Path` stays text, with forward slashes.
        """
        name = self.spelling(spellings)
        key = self.keys.setdefault(name, ForeignKey(self.prefix + name, None, is_given=False))
        if not self.has(name):
            if key.is_given:  # but empty, so the report lists it apart from the default that takes its place
                key.ignore(_OFF)
                self._replaced_keys.append(key)
                key = ForeignKey(key.name, None, is_given=False)
                self.keys[name] = key
            key.value = default
            return key
        try:
            key.value = _convert(key.value, value_type)
        except (ValueError, OverflowError):
            raise self.mistake(key, _TYPES_IN_WORDS[value_type]) from None
        if value_type is Path:
            key.value = clean_path(key, key.value)
        return key

    def spelling(self, spellings: Spellings) -> str:
        """Of several names for one setting, the first that the file gives. The others are reported as overruled."""
        if isinstance(spellings, str):
            return spellings
        chosen = next((name for name in spellings if self.has(name)), spellings[0])
        for name in spellings:
            if name != chosen and name in self.keys:
                self.keys[name].ignore(OVERRULED)
        return chosen

    def choice(self, name: str, choices: Sequence[str], default: str) -> ForeignKey:
        """The key, whose value must be one of `choices`. Its case and any spaces around it do not matter."""
        key = self.get(name, str, default)
        for choice in choices:
            if choice.lower() == key.value.strip().lower():
                key.value = choice
                return key
        raise self.mistake(key, f"one of {', '.join(choices)}")

    def section(self, spellings: Spellings, reasons: KeyReasons | None = None) -> "KeySection":
        """The section under a key, which is empty if the key is missing. Asking again gives the same section."""
        main_name = spellings if isinstance(spellings, str) else spellings[0]
        if main_name not in self._subsections:
            name = self.spelling(spellings)
            values = self.take(name, dict) or {}
            section = KeySection(self.file, f"{self.prefix}{name}.", values, reasons or self._reasons, self._opened)
            self._subsections[main_name] = section
        return self._subsections[main_name]

    def sections(self, name: str) -> list["KeySection"]:
        """The list of sections under a key. It can be asked for only once."""
        items = self.take(name, list) or []
        return [
            KeySection(self.file, f"{self.prefix}{name}.{index}.", values, self._reasons, self._opened)
            for index, values in enumerate(items)
        ]

    def arguments(self, key: ForeignKey, items: Sequence[object]) -> "KeySection":
        """The section that a key's `items`, such as `conv_dim=8`, make up. Asking again gives the same section."""
        if key.name not in self._subsections:
            arguments = KeySection(self.file, f"{key.name}.", {}, self._reasons, self._opened)
            for item in items:
                if not (isinstance(item, str) and "=" in item):
                    raise self.mistake(key, "made of items such as name=value")
                name, _, value = item.partition("=")
                arguments.add(name.strip(), value.strip().strip("'\""))
            key.ignore("its items are listed on their own")
            self._subsections[key.name] = arguments
        return self._subsections[key.name]

    def take(self, name: str, value_type: type) -> Any:
        """Return a key's value and remove the key, so that the report lists the keys inside that value instead."""
        value = self.get(name, value_type).value
        del self.keys[name]
        return value

    def ignore(self, patterns: str) -> None:
        """Report the keys that match as without effect, unless they end up carried or lost."""
        for name, key in self.keys.items():
            if is_among(name, patterns):
                key.ignore()

    def ignore_all(self, reason: str) -> None:
        for key in self.keys.values():
            key.ignore(reason)

    def lose_all(self, reason: str) -> None:
        for key in self.keys.values():
            if key.is_given:
                key.lose(reason)

    def mistake(self, key: ForeignKey, expected: str) -> UsageError:
        return UsageError(f"{self.file}: {key.name} should be {expected}.")

    def settled_keys(self) -> list[ForeignKey]:
        """Give every key a fate, and return those to report: the file's keys, and the defaults that were lost."""
        for name, key in self.keys.items():
            if key.is_given and not (key.carried_to or key.why_lost or key.why_needless):
                self._reasons.settle(name, key)
        return [key for key in (*self.keys.values(), *self._replaced_keys) if key.is_given or key.why_lost]


Scopes = Sequence[KeySection]
"""A section, followed by the sections from which it inherits the keys that it does not set."""


def inherited(scopes: Scopes, name: Spellings, value_type: type, default: object = None) -> ForeignKey:
    """The key from the first section that sets it, or else the default. Its values further out are overruled."""
    keys = [section.get(name, value_type, default) for section in scopes]
    chosen = next((key for key in keys if key.is_given), keys[-1])
    for key in keys:
        if key is not chosen:
            key.ignore(OVERRULED)
    return chosen


def given(*keys: ForeignKey) -> list[ForeignKey]:
    """Those of the keys that the file sets."""
    return [key for key in keys if key.is_given]


def lose(keys: Iterable[ForeignKey], reason: str) -> None:
    for key in keys:
        key.lose(reason)


def clean_path(key: ForeignKey, path: str) -> str:
    """One of the key's paths, with forward slashes and without a URL's credentials."""
    path = path.replace("\\", "/")  # Windows reads either slash
    clean = without_secrets(path)
    if clean != path:
        key.lose("the URL's credentials are not copied; put them in the environment")
    return clean


def is_among(name: str, patterns: str) -> bool:
    """Whether a name matches one of the patterns, which are separated by spaces: `cache_* xformers`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def as_list(value: object) -> list[Any]:
    """The items of a key that may hold either a list or a single item."""
    return value if isinstance(value, list) else [value]


def as_number(value: object) -> float:
    """The finite number that a value or its text stands for. Anything else, also a boolean, is a ValueError."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError
    if not abs(float(value)) < _LARGEST_NUMBER:  # which is also true of NaN
        raise ValueError
    return value if isinstance(value, int) else float(value)


def _convert(value: Any, value_type: type) -> Any:
    if value_type is bool:
        meaning = _meaning(value)
        if meaning not in (False, True):
            raise ValueError
        return bool(meaning)
    if value_type is float:
        return as_number(value)
    if value_type is int:
        number = as_number(value)
        if number % 1:
            raise ValueError
        return int(number)
    if not isinstance(value, str if value_type is Path else value_type):
        raise ValueError
    return value


def _meaning(value: Any) -> Any:
    """The boolean, number or None that a text stands for. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    if value.lower() == "none":
        return None
    return _SWITCH_WORDS.get(value.lower(), value)


def _reason_for(name: str, reasons: Mapping[str, str]) -> str | None:
    return next((reason for reason, patterns in reasons.items() if is_among(name, patterns)), None)
