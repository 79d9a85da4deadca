"""Filling the cache. Rank 0 lists, plans and commits; every rank of the worker pool hashes and encodes a share."""

import logging
from collections import ChainMap, Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, compress, groupby
from typing import NamedTuple

from trainer.base import activity
from trainer.base.concurrency import batched
from trainer.base.digests import digest_values
from trainer.base.results import PreprocessResult, Skipped
from trainer.base.text import count, name_some
from trainer.cache.build.commit import DataSet
from trainer.cache.build.encoding import Encoder
from trainer.cache.build.filling import Filler
from trainer.cache.build.garbage import without_full_collections
from trainer.cache.build.inventory import Inventory
from trainer.cache.build.parts import FinishedJobs, JobPart
from trainer.cache.build.receipts import Receipt, intact_manifest, read_receipt, stamp_sources, write_receipt
from trainer.cache.claims import record_claim
from trainer.cache.compatibility import find_missing_shards, manifests_under
from trainer.cache.index import FileIndex
from trainer.cache.keys import reads_pixels
from trainer.cache.layout import Cache
from trainer.cache.manifest import DamagedManifest, Manifest, Recipe, point_name_at
from trainer.cache.plan import planning
from trainer.cache.plan.data_checks import check_captions, check_usable, describe_skips
from trainer.cache.plan.examples import choose_examples
from trainer.cache.plan.pixels import reading_threads
from trainer.cache.plan.planning import Plan, SourceImage
from trainer.cache.plan.prompts import PromptReferences
from trainer.cache.plan.sample_table import needed_keys, tabulate
from trainer.cache.plan.samples import FieldValues, SampleBuilder
from trainer.cache.plan.scanning import Scanner
from trainer.cache.plan.summary import summarise
from trainer.cache.plan.thumbnails import ThumbnailIndex, Thumbnails
from trainer.cache.tables import rows_of_table
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.visibility import ranks_sharing
from trainer.cluster.worker_pool import ROUND_ITEMS, Task, WorkerPool
from trainer.config import Config
from trainer.config.prompts import sample_prompts
from trainer.config.schema import PairConfig
from trainer.data.sources import Container, find_files
from trainer.data.transcript import Message, replay, transcribing
from trainer.families import Family
from trainer.families.inputs import Input
from trainer.storage import DiskError, StorageError

log = logging.getLogger(__name__)

_USED_AS_IT_IS = "The cache is complete, and is used as it is, with no record of this run. %s"


def fill_cache(config: Config, family: Family, control: ControlPlane, part: JobPart | None = None) -> PreprocessResult:
    rank0_only = config.cache.encode_on == "rank0"
    threads = reading_threads(config, 1 if rank0_only else control.ranks_on_this_host)
    scanner, encoder = Scanner(config, threads), Encoder(config, family, control.device, threads)
    tasks: list[Task] = [
        scanner.stamps,
        scanner.scan,
        encoder.fingerprint,
        encoder.encode,
        encoder.unload,
        encoder.read_thumbnails,
    ]
    workers = WorkerPool(control, tasks, [0] if rank0_only else ranks_sharing(control, Cache.of(config).root))
    if not rank0_only and workers.size < control.size:
        log.info(
            "Only %d of %d ranks see what rank 0 writes to the cache, so only they fill it", workers.size, control.size
        )

    def build() -> PreprocessResult:
        builder = _Builder(config, family, workers, scanner, encoder)
        with without_full_collections():
            return builder.build_part(part) if part else builder.build()

    return workers.run(build, PreprocessResult)


class _Gathered(NamedTuple):
    data_set: DataSet
    images: int
    messages: list[Message] | None
    """What a receipt repeats. None if the next run has work left, and so must plan again."""


class _Builder:
    def __init__(self, config: Config, family: Family, workers: WorkerPool, scanner: Scanner, encoder: Encoder) -> None:
        self._config, self._family, self._workers = config, family, workers
        self._scanner, self._encoder = scanner, encoder
        self._cache, self._inputs = Cache.of(config), family.inputs
        self._shapes = planning.choose_shapes(config, family)
        self._prompt_references = PromptReferences(config)
        self._find = cache(partial(find_files, config))  # so that the stamp is of the very files that are built
        self._index = FileIndex.of_images(self._cache)
        self._examples: list[PairConfig] = []
        self._encoded = Counter[str]()
        """The new entries, by their input's first field."""

    def build(self) -> PreprocessResult:
        config = self._config
        with activity.phase("listing the sources"):
            stamp = stamp_sources(config, self._find)
        if result := self._reuse(stamp):
            return result

        # The plan takes most of the memory, and is gone before the manifest is written.
        data_set, images, messages = self._gather()
        with activity.phase("writing the manifest"):
            data_set.inventory.check_still_there()
            manifest, is_recorded = self._commit(data_set)
            if is_recorded and messages is not None:
                write_receipt(config, Receipt(manifest=manifest.id, stamp=stamp, images=images, messages=messages))
        self._announce(manifest)
        return self._result(images, data_set.skipped, manifest.id)

    def build_part(self, part: JobPart) -> PreprocessResult:
        """Encode one job's images. The last job to finish goes on to commit, which by then needs only a listing."""
        config = self._config
        what = digest_values(config.cache.name, self._recipe.model_dump(), part.total)
        finished = FinishedJobs(self._cache.parts / what, part)
        finished.begin()
        listing = planning.list_sources(config)
        plan = self._plan(replace(listing, containers=part.of_files(listing.containers), skipped=[]))
        plan.images = part.of_images(plan.images, files=len(listing.containers))
        self._encode(plan)
        if unfinished := finished.finish():
            others = name_some([f"{number or part.total}/{part.total}" for number in unfinished])
            log.info("This job has %s. The last of %s to finish commits the manifest.", self._work_done, others)
            return self._result(len(plan.images), plan.skipped, None)
        result = self.build()
        finished.clear()
        return result

    def _reuse(self, stamp: str) -> PreprocessResult | None:
        """The result of an earlier build from the same files, settings and encoders, if its manifest is still whole."""
        config = self._config
        receipt = read_receipt(config)
        if not (receipt and receipt.stamp == stamp and (manifest := intact_manifest(config, receipt))):
            return None
        if manifest.marker.recipe.model_dump(mode="json") != self._recipe.model_dump(mode="json"):
            return None
        self._examples = manifest.marker.examples
        if manifest.marker.prompts.keys() != set(self._prompt_keys()):
            return None
        replay(receipt.messages)
        try:
            point_name_at(self._cache, config.cache.name, manifest.id)
            record_claim(config, "preprocess", manifest.id)
        except StorageError as error:
            log.info(_USED_AS_IT_IS, error)
        self._announce(manifest)
        return self._result(receipt.images, manifest.skipped(), manifest.id)

    def _gather(self) -> _Gathered:
        """Plan the data set and encode what it lacks."""
        config = self._config
        with transcribing() as transcript:
            plan = self._plan_and_report()
        self._examples = choose_examples(config, self._family, plan.images, self._prompt_references)
        reported = len(plan.skipped)
        filler = self._encode(plan)
        check_usable(config, plan)
        if failed := plan.skipped[reported:]:
            log.warning("%s", describe_skips(config, failed))
        samples, inventory = filler.samples, filler.inventory
        if thumbnails := self._all_thumbnails(plan.images, filler.thumbnails, inventory.manifest):
            samples = samples.append_column("thumbnail", thumbnails.column([len(i.views) for i in plan.images]))
        keys = self._prompt_keys()
        prompts = list(compress(keys, ~inventory.lacks(keys)))
        data_set = DataSet(self._recipe, samples, inventory, plan.skipped, prompts, self._examples)
        has_work_left = failed or (config.validation.split and not thumbnails)
        is_repeatable = transcript.is_repeatable and not has_work_left
        return _Gathered(data_set, len(plan.images), transcript.messages if is_repeatable else None)

    def _plan_and_report(self) -> Plan:
        config = self._config
        listing = planning.list_sources(config, self._find)
        self._find.cache_clear()
        plan = self._plan(listing)
        check_usable(config, plan)
        check_captions(config, self._family, plan, listing)
        summarise(config, listing, plan, has_text=bool(self._family.text)).report()
        return plan

    def _commit(self, data_set: DataSet) -> tuple[Manifest, bool]:
        """Returns the manifest, and whether it was written. A read-only cache may hold an equal one."""
        try:
            manifest = data_set.commit(self._cache, self._config.cache.name)
            record_claim(self._config, "preprocess", manifest.id)
            return manifest, True
        except StorageError as error:
            if not (equal := self._equal_manifest(data_set)):
                raise
            log.info(_USED_AS_IT_IS, error)
            return equal, False

    def _equal_manifest(self, data_set: DataSet) -> Manifest | None:
        """A manifest with these very samples. In a copy of the cache a new one differs, if only by its stamps."""
        for manifest in manifests_under(self._cache, self._config.cache.name):
            marker = manifest.marker
            if (
                (marker.dataset, marker.recipe.holds_captions) == (data_set.identity, self._recipe.holds_captions)
                and _mixes_alike(marker.recipe, self._recipe)
                and marker.prompts.keys() >= set(data_set.prompts)
                and not find_missing_shards(self._cache, manifest.shards())
            ):
                return manifest
        return None

    def _plan(self, listing: planning.Listings) -> Plan:
        if excluded := self._workers.mismatched_ranks(self._scanner.stamps, _some_of_each_source(listing.containers)):
            log.info("These ranks do not see rank 0's files, so they only wait: %s", name_some([*map(str, excluded)]))
            self._workers.exclude(excluded)
        records = self._scanner.scan_changed(listing.files, self._index, self._workers)
        return planning.plan_images(self._config, self._shapes, listing, records, self._family)

    def _encode(self, plan: Plan) -> Filler:
        samples = tabulate(chain.from_iterable(map(self._samples.samples_of, plan.images)), self._recipe)
        wanted = needed_keys(samples, self._recipe, self._prompt_keys())
        filler = Filler(self._config, self._workers, self._encoder, plan, samples, Inventory(self._config, wanted))
        for kind in self._inputs:
            filler.fill(kind, self._prompts(kind))
            if kind is self._family.latent and filler.damage:  # so that later runs do not read those files again
                self._scanner.note_damage(self._index, filler.damage)
        self._encoded += filler.encoded
        return filler

    def _all_thumbnails(
        self, images: list[SourceImage], index: ThumbnailIndex, earlier: Manifest | None
    ) -> Thumbnails | None:
        """Every image's thumbnail, or None. Only a validation split is worth decoding again what is encoded already."""
        config, thumbnails = self._config, index.of(images)
        if not thumbnails.is_whole and earlier and earlier.has_thumbnails and earlier.marker.recipe == self._recipe:
            with suppress(DamagedManifest, DiskError):  # the index may have been deleted, which must lose nothing
                thumbnails.fill(rows_of_table(earlier.table("thumbnails")))
        if config.validation.split and (missing := thumbnails.missing(config)):
            with activity.phase("looking for near-copies", len(missing), shared=True):
                for crops in batched(missing, ROUND_ITEMS * self._workers.size):
                    shares = self._workers.map_shares(self._encoder.read_thumbnails, crops)
                    index.add(dict(ChainMap(*shares)))
            index.fill(thumbnails)
        return thumbnails if thumbnails.is_whole else None

    def _announce(self, manifest: Manifest) -> None:
        samples, buckets = count(manifest.marker.samples, "sample"), count(len(manifest.table("buckets")), "bucket")
        log.info("Cache %s: %s in %s; %s", self._cache, samples, buckets, self._work_done)

    def _result(self, usable: int, skipped: Sequence[Skipped], manifest: str | None) -> PreprocessResult:
        images, captions = self._encoded["image"] + self._encoded["reference"], self._encoded["caption"]
        return PreprocessResult(usable, images, captions, sorted(skipped), manifest)

    @property
    def _work_done(self) -> str:
        has_references = any(source.references for source in self._config.data.sources)
        fields = ("image", "reference") if has_references else ("image",)
        nouns = {"image": "clip"} if self._config.data.frames else {}
        pictures = ", ".join(count(self._encoded[field], nouns.get(field, field)) for field in fields)
        return f"encoded {pictures} and {count(self._encoded['caption'], 'caption')}"

    def _prompt_keys(self) -> list[str]:
        return [key for kind in self._inputs for key in self._prompts(kind)]

    def _prompts(self, kind: Input) -> dict[str, FieldValues]:
        """The entries that belong to no sample, by key: the unconditional embedding, then the sample prompts."""
        if kind is not self._family.text:
            return {}
        sample, entry_of = self._config.sample, partial(self._prompt_references.entry, kind)
        are_cached = sample.every and not self._config.lora.text_encoder
        pairs = sample_prompts(self._config) + self._examples if are_cached else []
        entries = [] if reads_pixels(kind) else [FieldValues((None,))]
        entries += [entry_of(text, pair.references) for pair in pairs for text in (pair.prompt, sample.negative_prompt)]
        return {self._samples.key(kind, entry): entry for entry in entries}

    @cached_property
    def _recipe(self) -> Recipe:
        return planning.write_recipe(self._config, self._family, self._shapes, self._inputs)

    @cached_property
    def _samples(self) -> SampleBuilder:
        return SampleBuilder(self._config, self._inputs, self._recipe)


def _mixes_alike(stored: Recipe, wanted: Recipe) -> bool:
    """Whether two recipes give their sources the same shares, which a data set's identity does not cover."""
    return stored.source_shares == wanted.source_shares or not any([*stored.source_shares, *wanted.source_shares])


def _some_of_each_source(containers: list[Container]) -> list[Container]:
    by_source = [list(group) for _, group in groupby(containers, key=lambda container: container.root.source)]
    return [group[position] for group in by_source for position in (0, len(group) // 2, -1)]
