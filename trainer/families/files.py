"""A model's files, in a diffusers folder or on the hub. Only what is asked for is downloaded."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from tqdm import tqdm

from trainer import activity
from trainer.config.schema import ModelConfig
from trainer.errors import UsageError
from trainer.text import decode_text

INDEX = "model_index.json"
_WEIGHTS = re.compile(
    r"[^.]+(?:\.(?P<variant>[^.-]+)[^.]*)?\.safetensors|[^.]+\.safetensors\.index(?:\.(?P<indexed>[^.]+))?\.json"
)
_SUPPORT = (".json", ".txt", ".model", ".jinja")


class ModelFiles:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.folder = Path(config.path).expanduser()
        self._commit: str | None = None
        if self.folder.is_dir():
            self._names = [f"{file.parent.name}/{file.name}" for file in self.folder.glob("*/[!.]*") if file.is_file()]
        else:
            self._open_hub()
        if not (self.folder / INDEX).is_file():
            raise UsageError(f"model.path: {config.path} has no {INDEX}, so it is not a diffusers pipeline.")
        self.index = _read_json(self.folder / INDEX)

    @property
    def components(self) -> list[str]:
        return [name for name, spec in self.index.items() if isinstance(spec, list) and spec[0] and name[0] != "_"]

    def has(self, name: str) -> bool:
        return name in self._names

    def provides(self, component: str) -> bool:
        """Whether there is enough to load it: a model needs weights besides its config."""
        names = self._needed(component)
        is_model = not component.startswith(("tokenizer", "scheduler", "feature_extractor"))
        return f"{component}/config.json" in names and any(map(_is_weights, names)) if is_model else bool(names)

    def is_downloaded(self, component: str) -> bool:
        return self.provides(component) and all((self.folder / name).is_file() for name in self._needed(component))

    def config(self, component: str, file_name: str = "config.json") -> dict[str, Any]:
        name = f"{component}/{file_name}"
        if not self.has(name):
            raise UsageError(f"model.path: {self._config.path} has no {name}.")
        self._download([name])
        return _read_json(self.folder / name)

    def variant(self, component: str) -> str | None:
        """The variant asked for if there is one, else the plain weights, else what there is."""
        found = {_variant_of(name) for name in self._names_in(component) if _is_weights(name)}
        return next((choice for choice in (self._config.variant, None, "fp16", "bf16") if choice in found), None)

    def fetch(self, component: str) -> list[Path]:
        """The files that loading `component` reads."""
        if not self.provides(component):
            raise UsageError(f"model.path: {self._config.path} lacks its {component} (weights must be .safetensors).")
        names = self._needed(component)
        self._download(names)
        return [self.folder / name for name in names]

    def _names_in(self, component: str) -> list[str]:
        return sorted(name for name in self._names if name.rpartition("/")[0] == component)

    def _needed(self, component: str) -> list[str]:
        variant = self.variant(component)
        return [
            name
            for name in self._names_in(component)
            if (
                _variant_of(name) == variant if _is_weights(name) else name.endswith(_SUPPORT) and ".index." not in name
            )
        ]

    def _open_hub(self) -> None:
        path = self._config.path
        if self.folder.is_file() or path.endswith((".safetensors", ".ckpt")):
            raise UsageError(f"model.path: {path} is a single file. Give a diffusers folder or a hub id.")
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
            raise UsageError(f"model.path: {path} is neither a folder nor a hub id like `owner/name`.")
        with self._explaining_hub_errors():
            self.folder = self._snapshot([INDEX], self._config.revision)
            self._commit = self.folder.name  # so that all components come from one commit
            self._names = [file.path for file in huggingface_hub.get_cached_repo_tree(path, revision=self._commit)]

    def _download(self, names: list[str]) -> None:
        if self._commit and (missing := [name for name in names if not (self.folder / name).is_file()]):
            with self._explaining_hub_errors():
                self._snapshot(missing, self._commit)

    def _snapshot(self, names: list[str], revision: str | None) -> Path:
        with activity.phase(f"downloading {names[0].partition('/')[0]}"):
            repository = self._config.path
            return Path(
                huggingface_hub.snapshot_download(
                    repository, revision=revision, allow_patterns=names, tqdm_class=_DownloadProgress
                )
            )

    @contextmanager
    def _explaining_hub_errors(self) -> Iterator[None]:
        path = self._config.path
        try:
            yield
        except GatedRepoError:
            raise UsageError(
                f"model.path: {path} is gated. Accept its terms at https://huggingface.co/{path}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from None
        except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
            reason = " ".join(str(error.__cause__ or error).split("\n")[:1])
            raise UsageError(
                f"model.path: {path} is not a folder here, and the hub did not provide it ({reason}). "
                "Check the name and the network; a private model needs `hf auth login` or HF_TOKEN."
            ) from None


class _DownloadProgress(tqdm):
    """Passes the hub's progress on to the current phase, and draws nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        self._counts_bytes = kwargs.get("unit") == "B"
        self._phase = activity.current()
        super().__init__(*args, **kwargs | {"disable": True})

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._phase.advance(0)
        if self._counts_bytes and self.total:
            self._phase.total, self._phase.note = int(self.total) >> 20 or None, "MiB"
            self._phase.done = max(self._phase.done, int(self.n) >> 20)

    def set_description(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_description_str = set_postfix_str = set_description


def _is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def _variant_of(name: str) -> str | None:
    match = _WEIGHTS.fullmatch(name)
    return match["variant"] or match["indexed"] if match else None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(decode_text(file.read_bytes())))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {error}") from None
