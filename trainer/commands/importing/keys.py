"""Another trainer's config keys. Each records whether it was carried over, lost or not needed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError
from trainer.commands.importing.files import REPEATED
from trainer.storage import without_secrets

OVERRULED = "overruled by another key"
_OFF = "off, or without effect at this value"
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LARGEST = 1e19  # above any seed, and small enough for all arithmetic
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    list: "a list",
    dict: "a section of keys",
}


@dataclass(eq=False)
class Key:
    """One imported key. Its reasons never quote the value, which might be a secret."""

    name: str
    value: Any
    is_given: bool = True
    """Whether the file sets the key. If not, the value is the other trainer's default."""
    targets: list[str] = field(default_factory=list)
    lost: str | None = None
    needless: str | None = None

    @property
    def is_off(self) -> bool:
        return not _meaning(self.value)

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason

    def ignore(self, reason: str = "without effect, given the other settings") -> None:
        """Mark the key as not needed. This applies only if it ends up neither carried over nor lost."""
        self.needless = self.needless or reason


@dataclass(frozen=True)
class Leftovers:
    """The reasons to report for keys that no converter reads. Each maps to space-separated patterns of key names."""

    needless: Mapping[str, str]
    lost: Mapping[str, str]
    neutral: Mapping[str, tuple[object, ...]]
    """The values, besides false, 0 and nothing, at which a key does nothing."""

    def record(self, name: str, key: Key) -> None:
        if name.endswith(REPEATED):
            key.ignore(OVERRULED)
        elif reason := _reason(name, self.needless):
            key.ignore(reason)
        elif key.is_off or _meaning(key.value) in self.neutral.get(name, ()):
            key.ignore(_OFF)
        else:
            key.lose(_reason(name, self.lost) or "no counterpart here")


class Table:
    """One section of another trainer's config file."""

    def __init__(self, file: Path, prefix: str, values: Mapping[str, Any]) -> None:
        self.file, self.prefix = file, prefix
        self.keys = {name: Key(prefix + name, value) for name, value in values.items()}
        self.overruled: list[Key] = []

    def add(self, name: str, label: str, value: object) -> None:
        """Add a key. If it is set more than once, the last value wins, as in kohya and SimpleTuner."""
        if earlier := self.keys.get(name):
            self.overruled.append(Key(earlier.name + REPEATED, None, needless=OVERRULED))
        self.keys[name] = Key(label, value)

    def get(self, name: str, kind: type = object, default: object = None) -> Key:
        """The key, converted to `kind`. As on a command line or in YAML, `"1e-4"` is a number and `"true"` is true."""
        key = self.keys.setdefault(name, Key(self.prefix + name, None, is_given=False))
        if not self.has(name):
            if key.is_given:
                key.ignore(_OFF)
                self.overruled.append(key)
                key = self.keys[name] = Key(key.name, None, is_given=False)
            key.value = default
            return key
        try:
            key.value = _convert(key.value, kind)
        except (ValueError, OverflowError):
            raise self.mistake(key, _EXPECTED[kind]) from None
        if kind is Path:
            key.value = clean_path(key, key.value)
        return key

    def choice(self, name: str, choices: str, default: str) -> Key:
        """The key, as one of the space-separated choices. Its case and any spaces around it do not matter."""
        key = self.get(name, str, default)
        key.value = next((word for word in choices.split() if word.lower() == key.value.strip().lower()), None)
        if key.value is None:
            raise self.mistake(key, f"one of {', '.join(choices.split())}")
        return key

    def has(self, name: str) -> bool:
        key = self.keys.get(name)
        return key is not None and key.is_given and key.value not in (None, "", "None")

    def first(self, *names: str) -> str:
        """Of several names for one setting, the first that is given."""
        chosen = next(filter(self.has, names), names[0])
        for name in names:
            if name != chosen and name in self.keys:
                self.keys[name].ignore(OVERRULED)
        return chosen

    def ignore(self, *names: str) -> None:
        for name in names:
            if name in self.keys:
                self.keys[name].ignore()

    def ignore_among(self, patterns: str) -> None:
        self.ignore(*(name for name in self.keys if is_among(name, patterns)))

    def ignore_all(self, reason: str) -> None:
        for key in self.keys.values():
            key.ignore(reason)

    def lose_all(self, reason: str) -> None:
        for key in self.keys.values():
            if key.is_given:
                key.lose(reason)

    def mistake(self, key: Key, expected: str) -> UsageError:
        return UsageError(f"{self.file}: {key.name} should be {expected}.")


def inherited(tables: Iterable[Table], name: str, kind: type, default: object = None) -> Key:
    """The key from the first table that sets it, or else the last table's default."""
    keys = [table.get(name, kind, default) for table in tables]
    chosen = next((key for key in keys if key.is_given), keys[-1])
    for key in keys:
        if key is not chosen:
            key.ignore(OVERRULED)
    return chosen


def clean_path(key: Key, path: str) -> str:
    """One of the key's paths, without a URL's credentials."""
    path = path.replace("\\", "/")  # Windows reads either slash
    if (clean := without_secrets(path)) != path:
        key.lose("the URL's credentials are not copied; put them in the environment")
    return clean


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str) or not abs(float(value)) < _LARGEST:
        raise ValueError
    return value if isinstance(value, int) else float(value)


def _convert(value: Any, kind: type) -> Any:
    if kind is bool:
        return bool((False, True).index(_meaning(value)))
    if kind is float:
        return number(value)
    if kind is int:
        if number(value) % 1:
            raise ValueError
        return int(number(value))
    if not isinstance(value, str if kind is Path else kind):
        raise ValueError
    return value


def _meaning(value: Any) -> Any:
    """The switch, number or nothing that text stands for, or else the value itself."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return None if value.lower() == "none" else _SWITCHES.get(value.lower(), value)


def _reason(name: str, reasons: Mapping[str, str]) -> str | None:
    return next((why for why, names in reasons.items() if is_among(name, names)), None)
