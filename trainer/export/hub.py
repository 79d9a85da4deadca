"""Uploading an export to the hub."""

import logging
from contextlib import ExitStack
from typing import BinaryIO, cast

from huggingface_hub import CommitOperationAdd, HfApi

from trainer import activity
from trainer.config.schema import ExportConfig
from trainer.errors import RunError, UsageError
from trainer.storage import LocalLocation, Location, explaining
from trainer.storage.hub_timeouts import hub_timeouts
from trainer.storage.local import scratch_folder
from trainer.storage.streams import ProgressReader, copy_stream
from trainer.text import brief

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 600  # the hub checks large files before it answers


def create_repository(config: ExportConfig) -> None:
    """Create the hub repository before the run, so that a missing login costs no training."""
    if not (repository := config.push_to):
        return
    hub = HfApi()
    try:
        with hub_timeouts():
            hub.create_repo(repository, private=config.private, exist_ok=True)
            hub.auth_check(repository, write=True)  # one that exists passes `create_repo` with any token
            is_private = hub.model_info(repository).private
    except Exception as error:  # the client raises those of its HTTP libraries too
        raise UsageError(
            f"export.push_to: cannot write to {repository}. Check the network, and run `hf auth login` with a token "
            f"that may. {brief(error)}"
        ) from None
    if config.private and not is_private:
        raise UsageError(f"export.push_to: {repository} exists already, and is public. Set export.private to false.")


def push(repository: str, folder: Location, names: list[str], step: int) -> None:
    """Upload the files and folders `names` of `folder`, in one commit."""
    paths = [path for name in names for path in [f"{name}/{f.path}" for f in _files_below(folder / name)] or [name]]
    with activity.phase("uploading to the hub", len(paths)) as phase, ExitStack() as held:
        try:
            held.enter_context(hub_timeouts(_COMMIT_SECONDS))
            additions = []
            for path in paths:
                # A stream and not a path, since its reads are the only sign of progress that the client gives.
                stream = held.enter_context(_on_disk(folder / path, held).open())
                additions.append(CommitOperationAdd(path, cast(BinaryIO, ProgressReader(stream))))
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


def _on_disk(file: Location, held: ExitStack) -> LocalLocation:
    """The file or a local copy, because the client reads it more than once."""
    if isinstance(file, LocalLocation):
        return file
    spare = held.enter_context(scratch_folder()) / "copy"
    with explaining("write", spare), file.open() as source, spare.path.open("wb") as copy:
        copy_stream(source, copy)
    return spare
