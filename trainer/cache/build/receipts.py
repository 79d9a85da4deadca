"""Receipts: which manifest a data set's files and settings gave, so that an unchanged one is only listed.

A receipt is only a shortcut: without it the same manifest and messages come out, more slowly.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from trainer.base.digests import digest_stream, digest_values
from trainer.cache.claims import own_claim
from trainer.cache.layout import FILE_FORMAT, Cache
from trainer.cache.manifest import DamagedManifest, Manifest, list_shards, newest_manifest, open_manifest
from trainer.cache.plan.masks import ALPHA
from trainer.cache.pointers import Pointer, read_pointer
from trainer.config import Config
from trainer.data.images import decoder_signature
from trainer.data.sources import FindFiles
from trainer.data.sources.base import Found
from trainer.data.sources.endings import bare_entries
from trainer.data.transcript import Message
from trainer.storage import DiskError, Location, StorageError

log = logging.getLogger(__name__)

_FILES_IN_A_BLOCK = 4096


class Receipt(Pointer):
    stamp: str
    """The `stamp_sources` of the listing that the manifest was built from."""
    images: int
    messages: list[Message]


def read_receipt(config: Config) -> Receipt | None:
    """The receipt of the last build with this config's data settings."""
    file = _file(config)
    try:
        return read_pointer(file, Receipt)
    except FileNotFoundError:
        pass
    except DiskError as error:
        log.warning("%s cannot be read: %s. The data set is planned again.", file, error.reason)
    except ValueError:
        log.warning("%s is damaged. The data set is planned again.", file)
    return None


def write_receipt(config: Config, receipt: Receipt) -> None:
    try:
        _file(config).write(receipt.to_bytes())
    except StorageError as error:
        log.info("Going on without saving the data set's receipt, which only saves time. %s", error)


def intact_manifest(config: Config, receipt: Receipt) -> Manifest | None:
    """The receipt's manifest, if a build would start from it and find nothing to repair. A build reports the damage."""
    cache = Cache.of(config)
    with suppress(DamagedManifest, DiskError):
        newest = newest_manifest(cache, config.cache.name)
        if not (manifest := open_manifest(cache, receipt.manifest)):
            return None
        manifest.verify_tables()
        shards, suspects = list_shards(cache), {file.path for file in cache.suspects.files()}
        if any(shards.get(info.shard) != info or info.shard in suspects for info in manifest.shards()):
            return None
        # Another manifest may hold other copies of the entries, and a resumed run must keep its own.
        return manifest if (own_claim(config, "preprocess") or (newest and newest.id)) == manifest.id else None
    return None


def stamp_sources(config: Config, find: FindFiles) -> str:
    """A hash of the names and stamps of all files that a build looks at, and of the code that interprets them."""
    return digest_values(_digest_code(), decoder_signature(), *_stamps(config, find))


def _stamps(config: Config, find: FindFiles) -> Iterator[object]:
    for index, source in enumerate(config.data.sources):
        words = bare_entries(source)
        yield words, _digest_found(find(index, source.path))
        partners = [entry for entry in source.references if entry not in words]
        partners += [source.mask] if source.mask and source.mask != ALPHA else []
        for path in filter(None, [source.metadata, *partners]):
            location = config.locate(path)
            yield location.address, (info := location.info()) and info.stamp
            if not info and path in partners and location.exists():
                yield _digest_found(find(index, path))


def _digest_found(found: Found) -> str:
    blocks = (found.files[start : start + _FILES_IN_A_BLOCK] for start in range(0, len(found.files), _FILES_IN_A_BLOCK))
    texts = ("".join([f"{file.path}\0{file.stamp}\0" for file in block]) for block in blocks)
    files = digest_stream(text.encode(errors="surrogatepass") for text in texts)
    unreadable = [(item.source, item.reason) for item in found.unreadable]
    return digest_values(found.root.label, found.root.address, found.is_selection, files, unreadable, found.loops)


@cache
def _digest_code() -> str:
    """A hash of the package's source, since any upgrade may read the same files differently, or say more of them."""
    modules = sorted(Path(__file__).parents[2].rglob("[!.]*.py"))
    return digest_stream(module.read_bytes() for module in modules)


def _file(config: Config) -> Location:
    """The receipt's file, named after the settings that a build reads. Training options are not among them."""
    data = config.data
    settings = (
        config.model_dump(mode="json", include={"model", "method", "data", "captions"}),
        config.cache.model_dump(mode="json", exclude={"path", "mirror", "mirror_gb"}),
        config.sample.model_dump(mode="json", include={"prompts", "references", "pairs", "from_data"}),
        bool(config.validation.split),
        ["repeats" in source.model_fields_set for source in data.sources],  # which overrides a kohya folder's
        list(config.captions.replace),  # whose order counts, and is not hashed with the mapping
    )
    return Cache.of(config).index / f"receipts-{FILE_FORMAT}/{digest_values(*settings)}.json"
