"""The configs that ship with the package, and which of a config's values came from them rather than from the user.

An upgrade may change a shipped config or a default. A run that has begun ignores such changes, and follows only what
its user has set.
"""

from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from trainer.config.schema import Config, Section, SourceConfig

CHECKSUMS = "SHA256SUMS"


def shipped_configs() -> Path:
    """The folder of the shipped configs: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    return in_wheel if in_wheel.is_dir() else package.parent / "configs"


def checksum_line(file: Path) -> str:
    """The file's line in SHA256SUMS, as `sha256sum` would write it."""
    return f"{sha256(file.read_bytes()).hexdigest()}  {file.name}"


def is_shipped(file: Path) -> bool:
    """Whether the file is a shipped config as it was released. One that the user has edited or added is their own."""
    folder = shipped_configs()
    if file.resolve().parent != folder.resolve():
        return False
    return checksum_line(file) in (folder / CHECKSUMS).read_text().splitlines()


def settings_of(section: Section, *, only_set: bool = False, prefix: str = "") -> dict[str, Any]:
    """Every value by its key, such as `optimizer.lr` or `data.sources.0.path`. With `only_set`, defaults are left out.

    Any list other than the sources is one value, and so is a mapping such as `lora.ranks`.
    """
    settings: dict[str, Any] = {}
    for name, value in section:
        if only_set and name not in section.model_fields_set:
            continue
        if isinstance(value, Section):
            settings |= settings_of(value, only_set=only_set, prefix=f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], SourceConfig):
            for index, source in enumerate(value):
                settings |= settings_of(source, only_set=only_set, prefix=f"{prefix}{name}.{index}.")
        else:
            settings[prefix + name] = value
    return settings


def keys_in(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys that a config file's values set. A top-level section with nothing under it sets none."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from keys_in(value, f"{prefix}{name}.")
        elif prefix or value is not None:
            yield f"{prefix}{name}"


def note_shipped_values(config: Config, names: list[str], user_keys: Collection[str]) -> None:
    """Record in `config.shipped` the values that came from the shipped configs `names`, and not from `user_keys`."""
    if not names:
        return
    config.shipped.names = names
    for key, value in settings_of(config, only_set=True).items():
        if not any(_keys_overlap(key, user_key) for user_key in user_keys):
            config.shipped.values[key] = value


def _keys_overlap(first: str, second: str) -> bool:
    """Whether the keys are equal or one lies below the other, as `data.sources.0.path` lies below `data.sources`."""
    return first == second or first.startswith(f"{second}.") or second.startswith(f"{first}.")
