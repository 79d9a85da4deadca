"""Finding out what the sources hold: each image's hash, size and caption."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer import activity
from trainer.cache.index import FileIndex, Record
from trainer.cluster.crew import Crew
from trainer.concurrency import map_ahead
from trainer.config import Config
from trainer.data.images import decoder_signature, measure
from trainer.data.sources import Container, Member, read_members
from trainer.digests import digest_bytes, digest_values
from trainer.storage import locate

_ROUND_BYTES = 4 << 30  # that each rank reads between two saves of the index


class Scanned(NamedTuple):
    container: Container
    records: list[Record]
    is_lasting: bool = True
    """False after an I/O error, which may be gone next time though the stamp is the same."""


class Scanner:
    def __init__(self, config: Config, threads: int) -> None:
        self._config, self._threads = config, threads

    def scan(self, containers: list[Container]) -> list[Scanned]:
        """The task that ranks share."""
        records: dict[Container, list[Record]] = {container: [] for container in containers}
        unreadable: set[Container] = set()
        for container, record, is_lasting in map_ahead(_record, self._members(containers), threads=self._threads):
            records[container].append(record)
            if not is_lasting:
                unreadable.add(container)
        return [Scanned(container, found, container not in unreadable) for container, found in records.items()]

    def scan_changed(self, containers: list[Container], index: FileIndex, crew: Crew) -> dict[Container, list[Record]]:
        """On the leader: every container's records, reading only those that the index does not know."""
        known = {c: index.recall(self._file(c), c.stamp, _stamp_of_failure(c)) for c in containers}
        records = {container: found for container, found in known.items() if found is not None}
        changed = [container for container in known if container not in records]
        with activity.phase("reading files", len(changed), shared=True):
            for batch in _rounds(changed, _ROUND_BYTES * crew.size):
                for share in crew.share_out(self.scan, batch):
                    for scanned in share:
                        records[scanned.container] = scanned.records
                        if scanned.is_lasting:
                            self.remember(index, scanned.container, scanned.records)
                index.save()
        return records

    def remember(self, index: FileIndex, container: Container, records: list[Record]) -> None:
        failed = any(record.problem for record in records)
        index.remember(self._file(container), _stamp_of_failure(container) if failed else container.stamp, records)

    def _file(self, container: Container) -> str:
        return digest_values(locate(container.path, self._config.storage_options).address)

    def _members(self, containers: list[Container]) -> Iterator[tuple[Container, Member]]:
        phase = activity.current()
        for container in containers:
            for member in read_members(container, self._config):
                yield container, member
                phase.advance(0)
            phase.advance()


def _record(item: tuple[Container, Member]) -> tuple[Container, Record, bool]:
    container, member = item
    try:
        data = member.read_image()
        facts = measure(data)
        try:
            caption = member.read_caption()
        except ValueError as error:
            raise ValueError(f"its caption cannot be used: {error}") from None
    except ValueError as error:
        return container, Record(member.name, problem=str(error)), True
    except OSError as error:
        return container, Record(member.name, problem=f"it cannot be read: {error}"), False
    return container, Record(member.name, digest_bytes(data), *facts, caption), True


def _stamp_of_failure(container: Container) -> str:
    # A file that failed is tried again once a decoder is installed or upgraded.
    return f"{container.stamp} {decoder_signature()}"


def _rounds(containers: list[Container], most_bytes: int) -> Iterator[list[Container]]:
    batch: list[Container] = []
    size = 0
    for container in containers:
        batch.append(container)
        size += container.size
        if size >= most_bytes:
            yield batch
            batch, size = [], 0
    yield batch
