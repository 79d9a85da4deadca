"""A data set on the Hugging Face hub, as the files of one split. They are then read like any others."""

import re
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.base.optional_imports import import_extra
from trainer.base.text import name_some
from trainer.config.schema import SourceConfig
from trainer.storage import LocalLocation


def is_hub_id(path: str) -> bool:
    """`owner/name`, unless that begins with a folder here, which makes it a path, perhaps a mistyped one."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)) and not LocalLocation(Path(path).parent).exists()


def resolve_hub_id(source: SourceConfig) -> tuple[str, set[str]]:
    """The URL of one commit of the repository, and the paths of the split's files in it."""
    datasets = import_extra("datasets", "datasets", f"{source.path} is not a folder here, and reading it from the hub")
    import huggingface_hub

    from trainer.storage.hub_timeouts import hub_timeouts

    try:
        with hub_timeouts():
            commit = huggingface_hub.dataset_info(source.path, revision=source.revision, timeout=30).sha
            splits = datasets.load_dataset_builder(source.path, source.subset, revision=commit).config.data_files
    except Exception as error:  # the two libraries' errors have no common base
        reason = " ".join(str(error).split())[:400]
        raise UsageError(
            f"{source.path} is not a folder here, and the hub did not provide it as a data set ({reason}). "
            "Check the name and `subset`; a gated or private one needs `hf auth login` or HF_TOKEN."
        ) from None
    files = {str(split): urls for split, urls in splits.items()}
    split = source.split or (next(iter(files)) if len(files) == 1 else "train")
    if split not in files:
        raise UsageError(
            f"{source.path} has no split `{split}`, only {name_some(list(files))}. Set the source's `split`."
        )
    root = f"hf://datasets/{source.path}@{commit}"
    return root, {url.removeprefix(f"{root}/") for url in files[split]}
