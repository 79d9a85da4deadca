"""The config being built. Each setting is validated as it is added, so the whole is valid at all times."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.base.errors import UsageError
from trainer.commands.importing.files import find_named
from trainer.commands.importing.keys import Key, Leftovers, Table
from trainer.config.schema import Config, SourceConfig
from trainer.config.writing import output_dir_for

Row = tuple[str, type, object, str]
"""A key that means the same here: the other trainer's name, type and default, and our key."""

BLANK = "FILL_IN"
_MAX_TABLES = 2000


@dataclass(frozen=True)
class Omission:
    key: str
    reason: str


@dataclass(frozen=True)
class Imported:
    """The report of an import. Each imported key is in exactly one of `carried`, `not_carried` and `needless`."""

    config: str
    trainer: str
    files: list[str]
    carried: dict[str, list[str]]
    not_carried: list[Omission]
    needless: list[Omission]
    fill_in: list[str]
    notes: list[str]


class Draft:
    def __init__(self, trainer: str, file: Path) -> None:
        self.trainer, self.files = trainer, [file]
        self.values: dict[str, Any] = {"output_dir": BLANK, "model": {"path": BLANK}, "data": {}}
        self.sources: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.reference_counts = range(1)
        """The numbers of references that the job's images and sample prompts may have."""
        self._tables: list[tuple[Table, Leftovers]] = []

    @property
    def needs_references(self) -> bool:
        return 0 not in self.reference_counts

    def table(self, file: Path, prefix: str, values: object, leftovers: Leftovers) -> Table:
        if not isinstance(values, dict):
            raise UsageError(f"{file}: {prefix.rstrip('.') or 'the top level'} should be a section of keys.")
        if len(self._tables) >= _MAX_TABLES:
            raise UsageError(f"{file} has more than {_MAX_TABLES:,} sections.")
        self._tables.append((Table(file, prefix, values), leftovers))
        return self._tables[-1][0]

    def section(self, table: Table, name: str, leftovers: Leftovers) -> Table:
        """The section under a key, which may be missing. Its keys are reported in place of that key."""
        values = table.get(name, dict, {}).value
        del table.keys[name]
        return self.table(table.file, f"{table.prefix}{name}.", values, leftovers)

    def sections(self, table: Table, name: str, leftovers: Leftovers) -> list[Table]:
        """The list of sections under a key. Their keys are reported in place of that key."""
        items = table.get(name, list, []).value
        del table.keys[name]
        return self.tables(table.file, f"{table.prefix}{name}", items, leftovers)

    def tables(self, file: Path, name: str, items: object, leftovers: Leftovers) -> list[Table]:
        if not isinstance(items, list):
            raise UsageError(f"{file} should hold a list of {name}.")
        return [self.table(file, f"{name}.{index}.", values, leftovers) for index, values in enumerate(items)]

    def arguments(self, table: Table, key: Key, items: Sequence[object], leftovers: Leftovers) -> Table:
        """Parse items such as `conv_dim=8` into a table."""
        arguments = self.table(table.file, f"{key.name}.", {}, leftovers)
        for item in items:
            if not (isinstance(item, str) and "=" in item):
                raise table.mistake(key, "made of items such as name=value")
            name, _, value = (part.strip() for part in item.partition("="))
            arguments.add(name, arguments.prefix + name, value.strip("'\""))
        key.ignore("its items are listed on their own")
        return arguments

    def follow(self, key: Key, *, is_required: bool = True) -> Path | None:
        """Find the file that the key names, and record it as read."""
        if not key.value:
            return None
        if file := find_named(key.value, self.files[0]):
            self.files.append(file)
            key.ignore("read, and its keys are listed on their own")
        elif is_required:
            raise UsageError(
                f"{self.files[0]}: {key.name} names {key.value}, which is not there. "
                f"Correct the path, or put that file beside {self.files[0].name}."
            )
        else:
            key.lose("the file is not there; put it beside the config and import again")
        return file

    def get(self, path: str, default: Any = None) -> Any:
        section, _, name = path.rpartition(".")
        return (self.values.get(section, {}) if section else self.values).get(name, default)

    def put(self, path: str, value: object, *keys: Key) -> bool:
        """Set `path` from `keys`, and return whether the schema accepts it. In a conflict, the earlier one stays."""
        if value is None:
            return False
        section, _, name = path.rpartition(".")
        values = self.values | ({section: self.values.get(section, {}) | {name: value}} if section else {name: value})
        if is_valid := _accepts(Config, values, path, keys):
            self.values = values
        return is_valid

    def copy(self, path: str, key: Key) -> bool:
        return self.put(path, key.value, key)

    def copy_all(self, table: Table, rows: Sequence[Row]) -> None:
        for name, kind, default, path in rows:
            self.copy(path, table.get(name, kind, default))

    def copy_if_on(self, path: str, key: Key) -> bool:
        return bool(key.value) and self.copy(path, key)

    def put_shared(self, path: str, choices: Sequence[tuple[object, Key]]) -> None:
        """Set a key that the other trainer has per data set and we have once. The first data set's value wins."""
        for value, key in choices:
            if value != choices[0][0]:
                key.lose(f"{path} is one setting for all sources, and follows the first")
        if choices and choices[0][0]:
            self.put(path, choices[0][0], *dict.fromkeys(key for value, key in choices if value == choices[0][0]))

    def put_for_all(self, tables: Sequence[Table], rows: Sequence[Row]) -> None:
        """Copy keys that mean the same here, but that the other trainer has per data set."""
        for name, kind, default, path in rows:
            keys = [table.get(name, kind, default) for table in tables]
            self.put_shared(path, [(key.value, key) for key in keys])

    def put_output_dir(self, folder: Key, name: str | None, *keys: Key) -> None:
        """Give the run a folder of its own. The other trainers share one among runs, and tell them apart by name."""
        if not name:
            self.copy("output_dir", folder)
            return
        path = f"{(folder.value or 'runs').rstrip('/')}/{name}"
        if os.path.exists(path):  # noqa: PTH110 (Path raises for a name that is too long)
            self.notes.append(f"{path} exists already, so output_dir is a new folder beside it.")
            path += "-steadytune"
        self.put("output_dir", path, folder, *keys)

    def put_in_source(self, source: dict[str, Any], name: str, value: object, *keys: Key) -> None:
        if value is not None and _accepts(SourceConfig, source | {name: value}, f"data.sources.{name}", keys):
            source[name] = value

    def finish(self, out: Path) -> tuple[dict[str, Any], Imported]:
        if self.get("output_dir") == BLANK:
            self.put("output_dir", output_dir_for(out))
        sources = self.sources or [{"path": BLANK}]
        if self.needs_references:
            sources = [source | {"references": source.get("references", [BLANK])} for source in sources]
        values = self.values | {"data": self.values["data"] | {"sources": sources}}
        paths = {name: self.get(name, "") for name in ("model.path", "controlnet.init_from")}
        for index, source in enumerate(sources):
            paths[f"data.sources.{index}.path"] = source["path"]
            for position, entry in enumerate(source.get("references", ())):
                paths[f"data.sources.{index}.references.{position}"] = entry
        others = {name: self.get(name, "") for name in ("output_dir", "model.base", "model.vae", "lora.init_from")}
        if on_drives := [name for name, path in (paths | others).items() if re.match(r"[A-Za-z]:/", path)]:
            self.notes.append(f"These are on a Windows drive, so correct them elsewhere: {', '.join(on_drives)}.")
        if self.get("model.path").lower().endswith((".ckpt", ".pt")):
            self.notes.append("model.path is a pickle, which is never opened here. Name its .safetensors instead.")
        keys = self._classified_keys()
        return values, Imported(
            config=str(out),
            trainer=self.trainer,
            files=[str(file) for file in self.files],
            carried={key.name: key.targets for key in keys if key.targets and not key.lost},
            not_carried=[
                Omission(key.name + " (its default)" * (not key.is_given), key.lost) for key in keys if key.lost
            ],
            needless=[Omission(k.name, k.needless) for k in keys if k.needless and not (k.targets or k.lost)],
            fill_in=[name for name, path in paths.items() if path == BLANK],
            notes=list(dict.fromkeys(self.notes)),
        )

    def _classified_keys(self) -> list[Key]:
        keys = []
        for table, leftovers in self._tables:
            for name, key in table.keys.items():
                if key.is_given and not (key.targets or key.lost or key.needless):
                    leftovers.record(name, key)
            keys += [key for key in (*table.keys.values(), *table.overruled) if key.is_given or key.lost]
        return keys


def _accepts(section: type[Config | SourceConfig], values: dict[str, Any], path: str, keys: Sequence[Key]) -> bool:
    try:
        section.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
        message = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
        for key in keys:
            key.lose(f"refused here: {'.'.join(map(str, mistake['loc']))} {message}".replace("  ", " "))
        return False
    for key in keys:
        if path not in key.targets:
            key.targets.append(path)
    return True
