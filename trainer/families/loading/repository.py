"""The files of a folder or of a hub repository. Only what is asked for is downloaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from tqdm import tqdm

from trainer.base import activity
from trainer.base.errors import RunError, SteadyTuneError, UsageError
from trainer.base.text import brief
from trainer.families.loading.host_lock import host_lock
from trainer.storage import LocalLocation, explaining, local_path
from trainer.storage.location import is_hidden
from trainer.storage.retries import hub_timeouts

_MIB = 1 << 20
_HUB_ID = r"\w[\w.-]*/[\w.-]+"
_HUB_FILE = re.compile(rf"(?P<repository>{_HUB_ID})/(?P<file>.+)")
_HUB_LINK = re.compile(
    rf"https://huggingface\.co/(?P<repository>{_HUB_ID})/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>.+)"
)


class Repository:
    def __init__(self, path: str, key: str, revision: str | None = None, *, first: str) -> None:
        """List the files of the folder or hub id `path`, which the config's `key` names.

        From the hub, the files that match the pattern `first` are downloaded at once, which resolves the commit.
        """
        self.path = path
        self.key = key
        self.folder = local_path(path)
        self.commit: str | None = None
        """The hub's commit, or None for a folder."""
        if LocalLocation(self.folder).is_folder():
            self.names = _names_in(self.folder)
            return
        if LocalLocation(self.folder).info() or path.endswith((".ckpt", ".pt", ".pth", ".bin")):
            raise UsageError(f"{key}: {path} is not a .safetensors or .gguf file. Pickles are never opened.")
        if not re.fullmatch(_HUB_ID, path):
            raise UsageError(f"{key}: {path} is neither a folder nor a hub id like `owner/name`.")
        with self._explaining_hub_errors():
            self.folder = self._snapshot([first], revision)
            self.commit = self.folder.name  # so that all components come from one commit
        try:
            self.names = sorted(file.path for file in huggingface_hub.get_cached_repo_tree(path, revision=self.commit))
        except CachedRepoTreeNotFoundError:  # offline, with what an older client has downloaded
            self.names = _names_in(self.folder)

    def is_downloaded(self, names: list[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    def fetch(self, names: list[str]) -> list[Path]:
        """The local paths of these files, which are downloaded if need be."""
        if self.commit and not self.is_downloaded(names):
            with self._explaining_hub_errors():
                self._snapshot(names, self.commit)
        return [self.folder / name for name in names]

    def _snapshot(self, names: list[str], revision: str | None) -> Path:
        with activity.phase(f"downloading {names[0].partition('/')[0]}"), host_lock(self.path, *names), hub_timeouts():
            folder = huggingface_hub.snapshot_download(
                self.path, revision=revision, allow_patterns=names, tqdm_class=_DownloadProgress
            )
        return Path(folder)

    @contextmanager
    def _explaining_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise UsageError(
                f"{self.key}: {self.path} is gated. Accept its terms at https://huggingface.co/{self.path}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from None
        except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise UsageError(
                f"{self.key}: {self.path} is not a folder here, and the hub did not provide it ({reason}). "
                "Check the name and the network; a private model needs `hf auth login` or HF_TOKEN."
            ) from None
        except SteadyTuneError:
            raise
        except Exception as error:  # the client passes on those of the disk, of HTTP and of Xet
            raise RunError(
                f"{self.key}: the download of {self.path} into {constants.HF_HUB_CACHE} failed "
                f"({brief(error) or 'no answer'}). Check the network, and that the folder is writable and has room; "
                "HF_HOME moves it. The same command continues."
            ) from None


def _names_in(folder: Path) -> list[str]:
    """The files in the folder and in its subfolders. Not `glob`, which takes an unreadable folder for an empty one."""
    with explaining("list", folder):
        entries = [entry for entry in folder.iterdir() if not is_hidden(entry.name)]
        names = [entry.name for entry in entries if entry.is_file()]
    subfolders = [entry for entry in entries if entry.is_dir() and entry.name != "lost+found"]
    for subfolder in subfolders:
        with explaining("list", subfolder):
            files = [file for file in subfolder.iterdir() if file.is_file() and not is_hidden(file.name)]
        names += [f"{subfolder.name}/{file.name}" for file in files]
    return sorted(names)


def is_single_file(path: str) -> bool:
    return path.removesuffix("?download=true").lower().endswith((".safetensors", ".sft", ".gguf"))


def fetch_file(path: str, key: str, revision: str | None = None) -> Path:
    """The local path of a file that is given as a path, as `owner/name/file` on the hub, or as the hub's link to it."""
    local = local_path(path)
    if LocalLocation(local).info():
        return local
    match = _HUB_LINK.fullmatch(path.removesuffix("?download=true")) or _HUB_FILE.fullmatch(path)
    if not match or LocalLocation(Path(local.parts[0])).is_folder():
        raise UsageError(f"{key}: there is no file {path}.")
    file = match["file"]
    repository = Repository(match["repository"], key, revision or match.groupdict().get("revision"), first=file)
    if file not in repository.names:
        raise UsageError(f"{key}: {repository.path} has no file {file}.")
    return repository.fetch([file])[0]


class _DownloadProgress(tqdm):
    """Passes the hub's progress on to the current phase, and shows no bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        self._counts_bytes = kwargs.get("unit") == "B"
        self._phase = activity.current()
        super().__init__(*args, **kwargs | {"disable": True})

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._phase.advance(0)
        if self._counts_bytes and self.total:
            self._phase.note = "MiB"
            self._phase.total = int(self.total) // _MIB or None
            self._phase.done = max(self._phase.done, int(self.n) // _MIB)

    def set_description(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_description_str = set_postfix_str = set_description
