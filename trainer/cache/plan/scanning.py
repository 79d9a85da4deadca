"""Finding out what the sources hold: each image's hash, size and caption."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

from trainer.base import activity
from trainer.base.concurrency import map_ahead
from trainer.base.digests import digest_bytes, digest_values
from trainer.base.errors import UsageError
from trainer.base.redaction import printable_line
from trainer.base.text import NotText, count, name_some
from trainer.cache.index import FileIndex, Record
from trainer.cache.plan.pixels import digest_file
from trainer.cluster.worker_pool import ROUND_ITEMS, WorkerPool
from trainer.config import Config
from trainer.data import clips
from trainer.data.captions import CaptionReader, encoding_advice
from trainer.data.images import MissingDecoder, decoder_signature, measure
from trainer.data.sources import CaptionPart, Container, Part, read_parts
from trainer.data.sources.endings import bare_entries, is_reference
from trainer.data.sources.leftovers import find_leftovers, posters_among
from trainer.data.transcript import TranscribedLogger, mark_unrepeatable
from trainer.storage import DiskError, is_url

log = TranscribedLogger(__name__)

_REFUSALS_SHOWN = 20
_ROUND_BYTES = 4 << 30  # that each rank reads between two saves of the index


@dataclass
class Scanned:
    container: Container
    records: list[Record] = field(default_factory=list)
    is_cacheable: bool = True
    """False if the same stamp may give other records next time, as after an I/O error."""
    refusals: list[tuple[str, str]] = field(default_factory=list)
    """What stops the run, because the fault is in the settings or the installation: each problem, with its remedy."""


class _Reading(NamedTuple):
    container: Container
    is_caption: bool
    record: Record
    is_cacheable: bool = True
    refusal: tuple[str, str] | None = None


class Scanner:
    def __init__(self, config: Config, threads: int) -> None:
        self._config, self._threads = config, threads

    def stamps(self, containers: list[Container]) -> list[str | None]:
        """The local files' stamps. They match on two hosts only for the same files, as a copy has another ctime."""
        local = [c for c in containers if not is_url(c.root.path)]
        infos = ((self._config.locate(c.root.path) / (c.archive or c).path).info() for c in local)
        return [info and info.stamp for info in infos]

    def scan(self, containers: list[Container]) -> list[Scanned]:
        """Read and hash these containers. The worker pool runs this on each rank's share."""
        results = {container: Scanned(container) for container in containers}
        captions: dict[tuple[Container, str], Record] = {}
        readings = map_ahead(
            partial(_read, takes_clips=bool(self._config.data.frames)), self._parts(containers), threads=self._threads
        )
        for container, is_caption, record, is_cacheable, refusal in readings:
            results[container].is_cacheable &= is_cacheable
            if refusal:
                results[container].refusals.append(refusal)
            if is_caption:
                captions[container, record.member] = record
            else:
                results[container].records.append(record)
        for container, scanned in results.items():
            scanned.records = [_captioned(r, captions.get((container, r.member))) for r in scanned.records]
        return list(results.values())

    def scan_changed(
        self, containers: list[Container], index: FileIndex, workers: WorkerPool | None
    ) -> dict[Container, list[Record]]:
        """Every container's records, on rank 0. It reads only the containers that the index does not know."""
        records = self._recall(index, containers)
        changed = list(dict.fromkeys(container for container in containers if container not in records))
        ranks = workers.size if workers else 1
        rounds = _rounds(changed, _ROUND_BYTES * ranks, ROUND_ITEMS * ranks)
        with activity.phase("reading files", len(changed), shared=True):
            for own in rounds:
                shares = workers.map_shares(self.scan, own) if workers else [self.scan(own)]
                for scanned in chain(*shares):
                    records[scanned.container] = scanned.records
                    if scanned.is_cacheable:
                        self._remember(index, scanned.container, scanned.records)
                    else:
                        mark_unrepeatable()
                index.save()
                _raise_refusals([refusal for scanned in chain(*shares) for refusal in scanned.refusals])
        return self._without_leftovers(records)

    def changed_bytes(self, containers: list[Container], index: FileIndex) -> int:
        """How much `scan_changed` would read."""
        known = self._recall(index, containers)
        return sum(container.size for container in containers if container not in known)

    def note_damage(self, index: FileIndex, problems: dict[Container, dict[str, str]]) -> None:
        """Mark members as broken, but only in indexed containers. The stamp of any other does not cover them."""
        for container, records in self._recall(index, list(problems)).items():
            marked = [r._replace(problem=problems[container].get(r.member, r.problem)) for r in records]
            self._remember(index, container, marked)
        index.save()

    def _without_leftovers(self, records: dict[Container, list[Record]]) -> dict[Container, list[Record]]:
        """Leave out the masks and the like in tar shards, whose members no listing shows."""
        left_out: dict[tuple[int, str], list[str]] = {}
        for container, members in records.items():
            source = self._config.data.sources[container.root.source]
            if container.kind == "tar" and not source.include_all:
                captioned = {record.member for record in members if record.caption}
                words = bare_entries(source)
                names = [record.member for record in members if not is_reference(record.member, words)]
                found = dict.fromkeys(posters_among(names), "poster") | find_leftovers(names, captioned, source).sorts
                records[container] = [record for record in members if record.member not in found]
                for member, what in found.items():
                    left_out.setdefault((container.root.source, what), []).append(container.name(member))
        for (index, what), names in left_out.items():
            log.warning(
                "Left out %s: %s. To train on them, set data.sources.%d.include_all=true.",
                *(count(len(names), what), name_some(names, 3), index),
            )
        return records

    def _recall(self, index: FileIndex, containers: list[Container]) -> dict[Container, list[Record]]:
        """The records of those containers that the index knows as they are now."""
        versions = [(self._file(container), container.stamp) for container in containers]
        known: dict[tuple[str, str], list[Record] | None] = dict.fromkeys(versions)
        failure = _mark_of_failure()
        for file, stamp, records in index.read():
            if (version := (file, stamp.removesuffix(failure))) in known:
                known[version] = records
        return {c: found for c, version in zip(containers, versions, strict=True) if (found := known[version])}

    def _remember(self, index: FileIndex, container: Container, records: list[Record]) -> None:
        failed = any(record.problem for record in records)
        index.remember(self._file(container), container.stamp + (_mark_of_failure() if failed else ""), records)

    def _file(self, container: Container) -> str:
        address = "/".join(filter(None, (container.root.address, container.path)))
        source = self._config.data.sources[container.root.source]
        columns = (
            () if container.kind == "image" else (source.image_column, source.caption_column, *bare_entries(source))
        )
        has_captions = container.kind != "image" or container.sidecars
        caption_settings = CaptionReader.of(self._config, container.root.source) if has_captions else ()
        return digest_values(address, *columns, *caption_settings, bool(self._config.data.frames))

    def _parts(self, containers: list[Container]) -> Iterator[tuple[Container, Part]]:
        phase = activity.current()
        for container in containers:
            for part in read_parts(container, self._config):
                yield container, part
                phase.advance(0)
            phase.advance()


def _read(item: tuple[Container, Part], *, takes_clips: bool) -> _Reading:
    container, part = item
    is_caption, is_covered = isinstance(part, CaptionPart), isinstance(part, CaptionPart) or part.is_covered
    try:
        if isinstance(part, CaptionPart):
            record = Record(part.member, caption=part.read())
        elif takes_clips:
            with part.open() as file:
                facts = clips.measure(file)  # first, so that a file past a limit is not hashed
                record = Record(part.member, digest_file(file), **facts._asdict())
        else:
            data = part.read()
            record = Record(part.member, digest_bytes(data), **measure(data)._asdict())
    except NotText as error:
        refusal = (
            f"{container.name(part.member)}: its caption cannot be read: {error}",
            encoding_advice(container.root.source),
        )
        return _Reading(container, is_caption, Record(part.member), False, refusal)
    except MissingDecoder as error:
        refusal = f"{container.name(part.member)}: {error}", "Install that, and run the same command again."
        return _Reading(container, is_caption, Record(part.member), False, refusal)
    except ValueError as error:
        record = Record(part.member, problem=str(error))
    except (OSError, DiskError) as error:
        reason = error.reason if isinstance(error, DiskError) else error
        return _Reading(container, is_caption, Record(part.member, problem=f"it cannot be read: {reason}"), False)
    return _Reading(container, is_caption, record, is_covered)


def _captioned(image: Record, caption: Record | None) -> Record:
    if caption is None or image.problem:
        return image
    if caption.problem:
        return Record(image.member, problem=f"its caption cannot be used: {caption.problem}")
    return image._replace(caption=caption.caption)


def _raise_refusals(refusals: list[tuple[str, str]]) -> None:
    if not refusals:
        return
    problems = sorted(printable_line(problem) for problem, _ in refusals)
    lines = [f"Cannot use {count(len(problems), 'file')}:", *(f"  {problem}" for problem in problems[:_REFUSALS_SHOWN])]
    if len(problems) > _REFUSALS_SHOWN:
        lines.append(f"  and {len(problems) - _REFUSALS_SHOWN:,} more")
    remedies = sorted({remedy for _, remedy in refusals})
    raise UsageError("\n".join([*lines, *remedies]))


def _mark_of_failure() -> str:
    """What is added to the stamp of a file that failed, so that it is tried again once a decoder is upgraded."""
    return f" {decoder_signature()}"


def _rounds(containers: list[Container], most_bytes: int, most_files: int) -> Iterator[list[Container]]:
    batch: list[Container] = []
    size = 0
    for container in containers:
        batch.append(container)
        size += container.size
        if size >= most_bytes or len(batch) >= most_files:
            yield batch
            batch, size = [], 0
    yield batch
