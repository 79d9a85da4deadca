"""Finding a config file, applying overrides, and writing it back."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from trainer.base.errors import UsageError
from trainer.base.redaction import without_plugin_secrets
from trainer.base.text import check_nesting, decode_text
from trainer.config.mistakes import describe_mistakes
from trainer.config.origins import is_shipped, keys_in, note_shipped_values, shipped_configs
from trainer.config.parsing import parse_yaml
from trainer.config.schema import Config
from trainer.config.schema.values import PathText
from trainer.config.variables import expand_variables
from trainer.storage import DiskError, LocalLocation, explaining, local_path, without_secrets

MAX_BYTES = 1 << 20
_ALTERNATIVES = {
    "train.steps": ("epochs", "min_steps", "max_steps"),
    "train.epochs": ("steps", "min_steps", "max_steps"),
}
_BOUNDS = ("train.min_steps", "train.max_steps")
_MOST_PARENTS = 16


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file, or a shipped config by its bare name. Overrides look like `"train.steps=20"`."""
    file = _find(local_path(path))
    overrides = list(overrides)
    own_keys = {override.partition("=")[0].strip() for override in overrides}
    values, files = _read_with_parents([file], own_keys)
    config = config_from(values, overrides, ", which extends ".join(map(str, files)) + "," * (len(files) > 1))
    note_shipped_values(config, [file.name for file in files if is_shipped(file)], own_keys)
    return config


def config_from(values: dict[str, Any], overrides: Iterable[str], origin: str) -> Config:
    for override in sorted(overrides, key=lambda text: text.startswith(_BOUNDS)):  # which train.epochs would drop
        _apply(values, override)
    try:
        check_nesting(values)
        return Config.model_validate(expand_variables(values, Config))
    except ValidationError as error:
        raise UsageError(describe_mistakes(error, origin)) from None
    except ValueError as error:
        raise UsageError(f"{origin} is not a valid config: {error}.") from None


def _read_with_parents(chain: list[Path], own_keys: set[str]) -> tuple[dict[str, Any], list[Path]]:
    """The last file's values on top of those that it extends, and the chain with those files.

    `own_keys` gains the keys that the user's own files set.
    """
    values = parse_yaml(read_config_text(file := chain[-1]), str(file)) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{file} should hold lines of `key: value`.")
    if not is_shipped(file):
        own_keys.update(keys_in(values))
    if (name := values.pop("extends", None)) is None:
        return values, chain
    if not (name and isinstance(name, str)):
        raise UsageError(f"{file}: extends should name one file.")
    parent = _find(local_path(expand_variables(name, PathText, f"{file}: extends")), child=file)
    if parent.resolve() in map(Path.resolve, chain) or len(chain) > _MOST_PARENTS:
        files = " extends ".join(map(str, [*chain, parent]))
        raise UsageError(f"These configs extend each other in a circle, or over {_MOST_PARENTS} deep: {files}.")
    inherited, chain = _read_with_parents([*chain, parent], own_keys)
    return _merged(inherited, values), chain


def _merged(inherited: dict[str, Any], own: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Mappings merge key by key, and all else is replaced. A section with nothing under it changes nothing."""
    merged = dict(inherited)
    for name in (name for name, value in own.items() if value is not None):
        _drop_alternatives(merged, prefix + name)
    for name, value in own.items():
        if isinstance(old := merged.get(name), dict) and (value is None or (value and isinstance(value, dict))):
            value = _merged(old, value or {}, f"{prefix}{name}.")
        merged[name] = value
    return merged


def _drop_alternatives(section: dict[str, Any], key: str) -> None:
    for name in _ALTERNATIVES.get(key, ()):
        section.pop(name, None)


def with_values(config: Config, values: Mapping[str, object], origin: str) -> Config:
    plain = config.model_dump(exclude_unset=True)
    for key, value in values.items():
        *sections, name = key.split(".")
        holder: Any = plain
        for section in sections:
            holder = holder[int(section)] if isinstance(holder, list) else holder.setdefault(section, {})
        holder[name] = value
    try:
        return Config.model_validate(plain)
    except ValidationError as error:
        raise UsageError(describe_mistakes(error, origin)) from None


def plain_config(config: Config) -> dict[str, Any]:
    """The config as JSON values that are safe to store: without `storage_options`, credentials or plug-ins' text."""
    values = config.model_dump(mode="json", exclude={"extends", "storage_options"})
    for source, plain in zip(config.data.sources, values["data"]["sources"], strict=True):
        if "repeats" not in source.model_fields_set:  # an explicit value would override a kohya folder's repeats
            del plain["repeats"]
    values["loss"]["options"] = without_plugin_secrets(values["loss"]["options"])
    values["callbacks"] = without_plugin_secrets(values["callbacks"])
    return _without_credentials(values)


def _without_credentials(value: Any) -> Any:
    """Covers every value that is a URL, whatever its key. A caption that only mentions one stays as it is."""
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return without_secrets(value) if isinstance(value, str) and re.match(r"\S*://", value) else value


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested values to dotted keys such as `train.steps` and `data.sources.0.path`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(index): item for index, item in enumerate(value)}
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def dump_config(config: Config) -> str:
    return yaml.safe_dump(plain_config(config), sort_keys=False, allow_unicode=True)


def _find(path: Path, child: Path | None = None) -> Path:
    """A `child` may extend the shipped config of its own name."""
    shipped, start = shipped_configs(), child.parent if child else Path()
    folders = [start, shipped] if len(path.parts) == 1 else [start]
    for candidate in (folder / f"{path}{suffix}" for folder in folders for suffix in ("", ".yaml")):
        if (found := LocalLocation(candidate)).exists() and not found.is_folder() and candidate != child:
            return candidate
    names = ", ".join(sorted(file.name for file in shipped.glob("*.yaml")))
    wanted = f"{start / path} for {child} to extend" if child else path
    raise UsageError(f"There is no config file {wanted}. The shipped ones are {names}.")


def read_config_text(file: Path) -> str:
    try:
        with explaining("read", file), file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it may have at most 1 MiB")
        return decode_text(data)
    except DiskError as error:
        raise UsageError(error) from None
    except ValueError as error:
        raise UsageError(f"Cannot read {file}: {error}.") from None


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (equals and key):
        raise UsageError("--set takes KEY=VALUE, such as --set train.steps=20.")
    *parents, last = path = tuple(key.split("."))
    holder: Any = values
    for part, next_part in zip(parents, path[1:], strict=True):
        slot = _slot(holder, part, key)
        if holder[slot] is None:
            holder[slot] = [] if next_part.isdecimal() else {}
        elif isinstance(slot, int) and isinstance(holder[slot], str):  # a source given as a bare path
            holder[slot] = {"path": holder[slot]}
        holder = holder[slot]
    value = parse_yaml(text, f"--set {key}", under=path)
    holder[_slot(holder, last, key)] = value
    if value is not None:
        _drop_alternatives(holder, key)


def _slot(holder: object, part: str, key: str) -> str | int:
    """The key or index that `part` names in `holder`, created if it is new."""
    if isinstance(holder, dict):
        holder.setdefault(part, None)
        return part
    if not isinstance(holder, list):
        raise UsageError(f"--set {key}: what comes before `{part}` is a single value, not a section.")
    if not part.isdecimal() or int(part) > len(holder):
        raise UsageError(f"--set {key}: `{part}` should be a position in the list, from 0 to {len(holder)}.")
    if int(part) == len(holder):
        holder.append(None)
    return int(part)
