"""Where a config's values came from: the user, a shipped config, or a default.

An upgrade may change the last two, so a run that has begun follows only the first.
"""

from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from trainer.config.schema import Config, Section, SourceConfig

CHECKSUMS = "SHA256SUMS"


def shipped_configs() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    return in_wheel if in_wheel.is_dir() else package.parent / "configs"


def checksum_line(file: Path) -> str:
    return f"{sha256(file.read_bytes()).hexdigest()}  {file.name}"


def is_shipped(file: Path) -> bool:
    """Whether the file is a shipped config as it was released. One that the user has edited or added is their own."""
    folder = shipped_configs()
    if file.resolve().parent != folder.resolve():
        return False
    return checksum_line(file) in (folder / CHECKSUMS).read_text().splitlines()


def settings_of(section: Section, *, only_set: bool = False, prefix: str = "") -> dict[str, Any]:
    """Every value by its key, such as `optimizer.lr` or `data.sources.0.path`. A list or a mapping is one value."""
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
    """The keys that a config file sets. A section with nothing under it sets none."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from keys_in(value, f"{prefix}{name}.")
        elif prefix or value is not None:
            yield f"{prefix}{name}"


def note_shipped_values(config: Config, names: list[str], own_keys: Collection[str]) -> None:
    """Record in the config that the shipped configs `names` gave it all values but those under the user's keys."""

    def is_own(key: str) -> bool:
        return any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in own_keys)

    if names:
        values = {key: value for key, value in settings_of(config, only_set=True).items() if not is_own(key)}
        config.shipped.names, config.shipped.values = names, values
