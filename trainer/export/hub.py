"""Uploading an export to the hub."""

import logging
import re
from collections.abc import Mapping, Set
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from trainer.base import activity
from trainer.base.errors import RunError, UsageError
from trainer.base.text import brief
from trainer.config.schema import ExportConfig
from trainer.export.card import CARD, is_unedited
from trainer.storage import Location
from trainer.storage.location import ProgressReader
from trainer.storage.placing import on_disk
from trainer.storage.retries import hub_timeouts

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 600  # the hub checks large files before it answers
_SECOND_CARD = "README-steadytune.md"


def create_repository(config: ExportConfig) -> None:
    """Create the hub repository before the run, so that a missing login costs no training."""
    repository = config.push_to
    if not repository:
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


def push(repository: str, files: Mapping[str, Location], step: int) -> None:
    """Upload the files, given by their paths on the hub, in one commit. What they replace stays in the history."""
    hub = HfApi()
    with activity.phase("uploading to the hub", len(files)) as phase, ExitStack() as held:
        try:
            held.enter_context(hub_timeouts(_COMMIT_SECONDS))
            before = hub.model_info(repository)
            present = {file.rfilename for file in before.siblings or ()}
            if CARD in present and CARD in files and _has_users_readme(hub, repository, files[CARD].read()):
                log.info("%s keeps the %s that it has. The model card is %s.", repository, CARD, _SECOND_CARD)
                files = {_SECOND_CARD if path == CARD else path: file for path, file in files.items()}
            additions = []
            for path, file in files.items():
                # A local file, since the client reads it more than once. It gets a stream and not the path, since its
                # reads are the only sign of progress that it gives.
                local_file = held.enter_context(on_disk(file))
                stream = held.enter_context(local_file.open())
                addition = CommitOperationAdd(path, cast(BinaryIO, ProgressReader(stream)))
                hub.preupload_lfs_files(repository, [addition])
                additions.append(addition)
                phase.advance()
            deletions = [CommitOperationDelete(path) for path in _outdated_shards(present, files.keys())]
            hub.create_commit(repository, [*additions, *deletions], commit_message=f"Step {step}")
        except Exception as error:
            raise RunError(
                f"The upload to {repository} failed. The export is safe, and the same command tries again. "
                f"{brief(error)}"
            ) from None
    log.info("Uploaded step %d to %s", step, repository)
    if present & files.keys():
        log.info("Its earlier files are in revision %s", before.sha)


def _has_users_readme(hub: HfApi, repository: str, card: bytes) -> bool:
    """Whether somebody has written or edited the repository's README."""
    readme = Path(hub.hf_hub_download(repository, CARD)).read_bytes()
    return not is_unedited(readme, card)


def _outdated_shards(present: Set[str], uploaded: Set[str]) -> list[str]:
    """The weight files of an earlier upload that had more or fewer shards. A loader might prefer them to the new."""

    def stem(path: str) -> str | None:
        found = re.fullmatch(r"(.+/diffusion_pytorch_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path)
        return found[1] if found else None

    replaced = set(map(stem, uploaded)) - {None}
    return sorted(path for path in present - uploaded if stem(path) in replaced)
