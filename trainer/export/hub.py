"""Uploading an export to the hub."""

import logging
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from trainer import activity
from trainer.config.schema import ExportConfig
from trainer.errors import RunError, UsageError
from trainer.storage import LocalLocation, Location
from trainer.text import brief

log = logging.getLogger(__name__)


def create_repository(config: ExportConfig) -> None:
    """Create the hub repository before the run, so that a missing login costs no training."""
    if not (repository := config.push_to):
        return
    hub = HfApi()
    try:
        hub.create_repo(repository, private=config.private, exist_ok=True)
        hub.auth_check(repository, write=True)  # one that exists passes `create_repo` with any token
        is_private = hub.model_info(repository).private
    except Exception as error:  # the client raises those of its HTTP libraries too
        raise UsageError(
            f"export.push_to: cannot write to {repository}. Run `hf auth login` with a token that may. {brief(error)}"
        ) from None
    if config.private and not is_private:
        raise UsageError(f"export.push_to: {repository} exists already, and is public. Set export.private to false.")


def push(repository: str, folder: Location, names: list[str], step: int) -> None:
    """Upload the files and folders `names` of `folder`, in one commit."""
    paths = [path for name in names for path in [f"{name}/{f.path}" for f in _files_below(folder / name)] or [name]]
    with activity.phase("uploading to the hub") as phase, tempfile.TemporaryDirectory() as scratch:
        try:
            additions = []
            for number, path in enumerate(paths):
                additions.append(CommitOperationAdd(path, _on_disk(folder / path, Path(scratch, str(number)))))
                HfApi().preupload_lfs_files(repository, additions[-1:])
                phase.advance()
            HfApi().create_commit(repository, additions, commit_message=f"Step {step}")
        except Exception as error:
            raise RunError(
                f"The upload to {repository} failed. The export is in {folder}, and the same command tries again. "
                f"{brief(error)}"
            ) from None
    log.info("Uploaded the export to %s", repository)


def _files_below(location: Location) -> list:
    return [] if location.info() else location.files()


def _on_disk(file: Location, spare: Path) -> Path:
    if isinstance(file, LocalLocation):
        return file.path
    with file.open() as source, spare.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return spare
