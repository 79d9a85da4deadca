"""Having the workers encode what a plan's samples need and the cache lacks."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, compress
from operator import attrgetter

import numpy as np
import pyarrow as pa

from trainer.base import activity
from trainer.base.concurrency import batched
from trainer.base.errors import UsageError
from trainer.base.results import Skipped
from trainer.base.text import count, size
from trainer.cache.build.encoding import Encoder, Job, Outcome
from trainer.cache.build.inventory import Inventory
from trainer.cache.build.needs import Need, Needs
from trainer.cache.keys import reads_pixels
from trainer.cache.layout import Cache
from trainer.cache.plan.planning import Plan
from trainer.cache.plan.samples import FieldValues, stored_bytes
from trainer.cache.plan.thumbnails import ThumbnailIndex
from trainer.cluster.worker_pool import ROUND_ITEMS, WorkerPool
from trainer.config import Config
from trainer.data.sources import Container
from trainer.families.inputs import Input
from trainer.families.loading.fingerprints import refuse_other_weights
from trainer.storage import LocalLocation

log = logging.getLogger(__name__)

_ENTRIES_MEASURED = 10_000  # for the disk space; more are estimated from so many


class Filler:
    """Images that cannot be encoded move to the plan's skips, and their rows leave `samples`."""

    def __init__(
        self, config: Config, workers: WorkerPool, encoder: Encoder, plan: Plan, samples: pa.Table, inventory: Inventory
    ) -> None:
        self._config, self._cache, self._workers, self._encoder = config, Cache.of(config), workers, encoder
        self._plan, self.samples, self.inventory = plan, samples, inventory
        self.thumbnails = ThumbnailIndex(config)
        self.encoded = Counter[str]()
        """The new entries, by their input's first field."""
        self.damage: dict[Container, dict[str, str]] = {}
        """The reason for each image that will never decode, by its container and member."""

    def fill(self, kind: Input, prompts: Mapping[str, FieldValues]) -> None:
        """Encode the input's entries that the cache lacks: those of the `prompts`, and then the samples'."""
        needs = Needs(self._config, kind, self._plan.images, self.samples, self.inventory)
        is_latent = kind.name == "latent"
        first = [Job(key, kind.name, prompts[key]) for key in compress(prompts, self.inventory.lacks(prompts))]
        places = needs.to_encode(besides=prompts)
        if not (total := len(first) + len(places)):
            return
        # At random, since a stride could keep meeting the same one of an image's resolutions.
        measured = np.random.default_rng(0).permutation(places)[:_ENTRIES_MEASURED]
        self._check_disk_space(kind, [*first, *needs.jobs(measured)], total)
        refuse_other_weights(kind.encoders, self._workers.mismatched_ranks(self._encoder.fingerprint, kind.encoders))
        with activity.phase(f"encoding {kind.fields[0]}s", total, shared=True):
            outcome = self._encode(kind, chain(first, needs.jobs(places, with_thumbnails=is_latent)))
        if outcome.truncated:
            log.warning("The text encoder reads only the start of %s.", count(outcome.truncated, "over-long caption"))
        if prompts and not reads_pixels(kind) and (reason := outcome.failed.get(next(iter(prompts)))):
            raise UsageError(f"The empty prompt cannot be used: {reason}.")
        unmet = list(needs.at(needs.unmet()))
        if is_latent:
            self._note_damage(unmet, outcome.damaged)
        self._drop(kind, unmet, outcome.damaged | outcome.failed)

    def _encode(self, kind: Input, jobs: Iterable[Job]) -> Outcome:
        total = Outcome()
        for own in batched(jobs, ROUND_ITEMS * self._workers.size):
            if not reads_pixels(kind):  # so that equal captions give equal batches, whatever their files are called
                own.sort(key=attrgetter("key"))
            self._collect(self._workers.map_shares(self._encoder.encode, own), total)
            # The unconditional embedding is not one of the user's captions.
            keys = (job.key for job in own if None not in job.entry.values)
            self.encoded[kind.fields[0]] += int(np.count_nonzero(~self.inventory.lacks(keys)))
        self._workers.on_each(self._encoder.unload, [kind.name])
        return total

    def _collect(self, outcomes: list[Outcome], total: Outcome) -> None:
        for outcome in outcomes:
            total.truncated += outcome.truncated
            total.damaged |= outcome.damaged
            total.failed |= outcome.failed
        shards = [shard for outcome in outcomes for shard in outcome.shards]
        self.inventory.add(shards)
        if not set(shards) <= self.inventory.shards.keys():
            raise UsageError(
                f"Rank 0 cannot see the shards that other ranks wrote to {self._cache}. A network disk may show "
                "them late: run the same command again, or set cache.encode_on to rank0."
            )
        self.thumbnails.add({key: taken for outcome in outcomes for key, taken in outcome.thumbnails.items()})

    def _check_disk_space(self, kind: Input, some: list[Job], total: int) -> None:
        needed = stored_bytes(kind, [job.entry for job in some], self._config.cache) * total // len(some)
        if isinstance(root := self._cache.root, LocalLocation) and needed > (free := root.free_bytes()):
            raise UsageError(
                f"{root} has {size(free)} free, and the {kind.fields[0]}s still to be encoded take {size(needed)}. "
                "Free some space, or change cache.path, cache.dtype or cache.captions. What is finished is kept."
            )

    def _note_damage(self, unmet: list[Need], damaged: dict[str, str]) -> None:
        for need in unmet:
            if need.position == 0 and need.key in damaged:
                container, record, *_ = self._plan.images[need.image]
                self.damage.setdefault(container, {}).setdefault(record.member, damaged[need.key])

    def _drop(self, kind: Input, unmet: list[Need], reasons: dict[str, str]) -> None:
        if not unmet:
            return
        images, is_kept = self._plan.images, np.ones(len(self._plan.images), bool)
        subject = "" if kind.fields[0] == "image" else f"its {kind.fields[0]} cannot be used: "
        for need in unmet:
            if is_kept[need.image]:
                is_kept[need.image] = False
                reason = reasons.get(need.key, "it vanished while it was being read")
                self._plan.skipped.append(Skipped(images[need.image].source, subject + reason))
        self.samples = self.samples.filter(np.repeat(is_kept, [len(image.views) for image in images]))
        self._plan.images = list(compress(images, is_kept))
