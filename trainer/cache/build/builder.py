"""Filling the cache. Rank 0 lists, plans and commits; every rank of the worker pool hashes and encodes a share."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import NamedTuple

from trainer import activity
from trainer.cache.build import planning
from trainer.cache.build.encoding import Encoder, Job, Outcome
from trainer.cache.build.examples import choose_examples
from trainer.cache.build.garbage import without_full_collections
from trainer.cache.build.inventory import Inventory
from trainer.cache.build.parts import FinishedJobs, JobPart
from trainer.cache.build.pixels import reading_threads
from trainer.cache.build.planning import Plan, SourceImage
from trainer.cache.build.prompts import PromptReferences
from trainer.cache.build.receipts import Receipt, intact_manifest, read_receipt, stamp_sources, write_receipt
from trainer.cache.build.samples import FieldValues, SampleBuilder, entries_of, stored_bytes
from trainer.cache.build.scanning import Scanner
from trainer.cache.build.summary import summarise
from trainer.cache.build.thumbnails import Thumbnails
from trainer.cache.claims import record_claim
from trainer.cache.compatibility import find_missing_shards, manifests_under
from trainer.cache.index import FileIndex, Record
from trainer.cache.keys import reads_pixels
from trainer.cache.layout import Cache
from trainer.cache.manifest import DamagedManifest, Manifest, Recipe, Sample, commit_manifest, identify, point_name_at
from trainer.cache.tables import rows_of_table
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.visibility import ranks_sharing
from trainer.cluster.worker_pool import Task, WorkerPool
from trainer.config import Config
from trainer.config.schema import PairConfig
from trainer.data.sources import Container, Listing, find_files
from trainer.data.transcript import replay, transcribing
from trainer.digests import digest_values
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.inputs import Input
from trainer.families.loading.fingerprints import refuse_other_weights
from trainer.results import PreprocessResult, Skipped
from trainer.storage import DiskError, LocalLocation, StorageError
from trainer.text import count, name_some, size

log = logging.getLogger(__name__)

_USED_AS_IT_IS = "The cache is complete, and is used as it is, with no record of this run. %s"


def fill_cache(config: Config, family: Family, control: ControlPlane, part: JobPart | None = None) -> PreprocessResult:
    rank0_only = config.cache.encode_on == "rank0"
    threads = reading_threads(config, 1 if rank0_only else control.ranks_on_this_host)
    scanner, encoder = Scanner(config, threads), Encoder(config, family, control.device, threads)
    tasks: list[Task] = [scanner.stamps, scanner.scan, encoder.fingerprint, encoder.encode, encoder.read_thumbnails]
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


class _Planned(NamedTuple):
    image: SourceImage
    samples: list[Sample]

    def keys(self, kind: Input) -> list[str]:
        return [key for sample in self.samples for key in sample.keys[kind.name] if key]


class _Builder:
    def __init__(self, config: Config, family: Family, workers: WorkerPool, scanner: Scanner, encoder: Encoder) -> None:
        self._config, self._family, self._workers = config, family, workers
        self._scanner, self._encoder = scanner, encoder
        self._cache, self._inputs = Cache.of(config), family.inputs
        self._shapes = planning.choose_shapes(config, family)
        self._prompt_references = PromptReferences(config)
        self._examples: list[PairConfig] = []
        self._encoded = Counter[str]()
        """The new entries, by their input's first field."""

    def build(self) -> PreprocessResult:
        config = self._config
        find = cache(partial(find_files, config))  # one listing, so that the stamp is of the very files that are built
        with activity.phase("listing the sources"):
            stamp = stamp_sources(config, find)
        if result := self._reuse(stamp):
            return result

        with transcribing() as transcript:
            listing = planning.list_sources(config, find)
            find.cache_clear()
            plan, records = self._plan(listing)
            planning.check_skips(config, len(plan.images), plan.skipped)
            planning.check_captions(config, self._family, plan, listing)
            summarise(config, listing, plan, has_text=bool(self._family.text)).report()
        self._examples = choose_examples(config, self._family, plan.images, self._prompt_references)
        reported = len(plan.skipped)
        samples, inventory = self._encode(plan, records)
        planning.check_skips(config, len(plan.images), plan.skipped)
        planning.check_some_train(plan)
        if failed := plan.skipped[reported:]:
            log.warning("%s", planning.describe_skips(config, failed))
        thumbnails = self._all_thumbnails(plan.images, inventory.manifest)

        with activity.phase("writing the manifest"):
            inventory.check_still_there()
            manifest, is_recorded = self._commit(plan, samples, inventory, thumbnails)
            has_work_left = failed or (config.validation.split and not thumbnails)
            if is_recorded and transcript.is_repeatable and not has_work_left:
                images, messages = len(plan.images), transcript.messages
                write_receipt(config, Receipt(manifest=manifest.id, stamp=stamp, images=images, messages=messages))
        self._announce(manifest)
        return self._result(len(plan.images), plan.skipped, manifest.id)

    def build_part(self, part: JobPart) -> PreprocessResult:
        """Encode one job's images. The last job to finish goes on to commit, which by then needs only a listing."""
        config = self._config
        what = digest_values(config.cache.name, self._recipe.model_dump(), part.total)
        finished = FinishedJobs(self._cache.parts / what, part)
        finished.begin()
        listing = planning.list_sources(config)
        plan, records = self._plan(replace(listing, containers=part.of_files(listing.containers), skipped=[]))
        plan.images = part.of_images(plan.images, files=len(listing.containers))
        self._encode(plan, records)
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

    def _commit(
        self, plan: Plan, samples: list[Sample], inventory: Inventory, thumbnails: dict[str, bytes] | None
    ) -> tuple[Manifest, bool]:
        """Returns the manifest, and whether it was written. A read-only cache may hold an equal one."""
        config = self._config
        prompts = [key for key in self._prompt_keys() if key in inventory.entries]
        contents = (samples, plan.skipped, inventory.entries, inventory.shards, prompts, thumbnails, self._examples)
        try:
            manifest = commit_manifest(self._cache, config.cache.name, self._recipe, *contents)
            record_claim(config, "preprocess", manifest.id)
            return manifest, True
        except StorageError as error:
            if not (equal := self._equal_manifest(samples, prompts)):
                raise
            log.info(_USED_AS_IT_IS, error)
            return equal, False

    def _equal_manifest(self, samples: list[Sample], prompts: list[str]) -> Manifest | None:
        """A manifest with these very samples. In a copy of the cache a new one differs, if only by its stamps."""
        dataset, _ = identify(samples, self._recipe)
        for manifest in manifests_under(self._cache, self._config.cache.name):
            marker = manifest.marker
            is_equal = (marker.dataset, marker.recipe.holds_captions) == (dataset, self._recipe.holds_captions)
            if (
                is_equal
                and marker.prompts.keys() >= set(prompts)
                and not find_missing_shards(self._cache, manifest.shards())
            ):
                return manifest
        return None

    def _plan(self, listing: Listing) -> tuple[Plan, dict[Container, list[Record]]]:
        self._index = FileIndex.of_images(self._cache)
        if excluded := self._workers.mismatched_ranks(self._scanner.stamps, _some_of_each_source(listing.containers)):
            log.info("These ranks do not see rank 0's files, so they only wait: %s", name_some([*map(str, excluded)]))
            self._workers.exclude(excluded)
        records = self._scanner.scan_changed(listing.files, self._index, self._workers)
        return planning.plan_images(self._config, self._shapes, listing, records, self._family), records

    def _encode(self, plan: Plan, records: dict[Container, list[Record]]) -> tuple[list[Sample], Inventory]:
        """Returns the samples that are now in the cache. The other images move to the plan's skips."""
        planned = [_Planned(image, self._samples.samples_of(image)) for image in plan.images]
        cached = [kind for kind in self._inputs if self._recipe.is_cached(kind.name)]
        wanted = set(self._prompt_keys())
        inventory = Inventory(self._config, wanted.union(*(each.keys(kind) for each in planned for kind in cached)))
        for kind in self._inputs:
            outcome = self._encode_input(kind, planned if kind in cached else [], inventory)
            if kind is self._family.latent:
                self._remember_damage(planned, records, outcome.damaged)
                self._thumbnails.add(outcome.thumbnails)
            if kind in cached:
                planned = _drop_failures(kind, planned, inventory, outcome, plan.skipped)
        plan.images = [each.image for each in planned]
        return [sample for each in planned for sample in each.samples], inventory

    def _encode_input(self, kind: Input, planned: list[_Planned], inventory: Inventory) -> Outcome:
        prompts = self._prompts(kind)
        missing = {key: entry for key, entry in prompts.items() if key not in inventory.entries}
        for image, samples in (each for each in planned if not all(k in inventory.entries for k in each.keys(kind))):
            for sample in samples:
                entries = entries_of(kind, image, sample.views, sample.captions, self._config)
                for key, entry in zip(sample.keys[kind.name], entries, strict=True):
                    if entry and key not in inventory.entries:
                        missing.setdefault(key, entry)
        if not missing:
            return Outcome()
        # Images stay in the listing's order, in which each shard or table is read once.
        keys = missing if reads_pixels(kind) else sorted(missing)
        first_views = {each.samples[0].keys["latent"][0] for each in planned} if kind is self._family.latent else set()
        jobs = [Job(key, kind.name, missing[key], takes_thumbnail=key in first_views) for key in keys]
        self._check_disk_space(stored_bytes(kind, missing.values(), self._config.cache), f"{kind.fields[0]}s")
        refuse_other_weights(kind.encoders, self._workers.mismatched_ranks(self._encoder.fingerprint, kind.encoders))
        with activity.phase(f"encoding {kind.fields[0]}s", len(jobs), shared=True):
            outcome = self._collect(self._workers.map_shares(self._encoder.encode, jobs), inventory)
        # The unconditional embedding is not one of the user's captions.
        encoded = (entry for key, entry in missing.items() if key in inventory.entries)
        self._encoded[kind.fields[0]] += sum(None not in entry.values for entry in encoded)
        if outcome.truncated:
            log.warning("The text encoder reads only the start of %s.", count(outcome.truncated, "over-long caption"))
        if prompts and not reads_pixels(kind) and (reason := outcome.failed.get(next(iter(prompts)))):
            raise UsageError(f"The empty prompt cannot be used: {reason}.")
        return outcome

    def _all_thumbnails(self, images: list[SourceImage], earlier: Manifest | None) -> dict[str, bytes] | None:
        """Every image's thumbnail, or None. Only a validation split is worth decoding again what is encoded already."""
        known, missing = self._thumbnails.of(images)
        if missing and earlier and earlier.has_thumbnails and earlier.marker.recipe == self._recipe:
            with suppress(DamagedManifest, DiskError):  # the index may have been deleted, which must lose nothing
                known = dict(rows_of_table(earlier.table("thumbnails"))) | known
            missing = [crop for crop in missing if crop.digest not in known]
        if missing and self._config.validation.split:
            with activity.phase("looking for near-copies", len(missing), shared=True):
                for taken in self._workers.map_shares(self._encoder.read_thumbnails, missing):
                    self._thumbnails.add(taken)
            known |= self._thumbnails.of(images)[0]
        return known if all(crop.digest in known for crop in missing) else None

    def _announce(self, manifest: Manifest) -> None:
        samples, buckets = count(manifest.marker.samples, "sample"), count(len(manifest.table("buckets")), "bucket")
        log.info("Cache %s: %s in %s; %s", self._cache, samples, buckets, self._work_done)

    def _result(self, usable: int, skipped: list[Skipped], manifest: str | None) -> PreprocessResult:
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
        pairs = sample.every_prompt + self._examples if sample.every and not self._config.lora.text_encoder else []
        entries = [] if reads_pixels(kind) else [FieldValues((None,))]
        entries += [entry_of(text, pair.references) for pair in pairs for text in (pair.prompt, sample.negative_prompt)]
        return {self._samples.key(kind, entry): entry for entry in entries}

    @cached_property
    def _recipe(self) -> Recipe:
        return planning.write_recipe(self._config, self._family, self._shapes, self._inputs)

    @cached_property
    def _thumbnails(self) -> Thumbnails:
        return Thumbnails(self._config)

    @cached_property
    def _samples(self) -> SampleBuilder:
        return SampleBuilder(self._config, self._inputs, self._recipe)

    def _check_disk_space(self, needed: int, what: str) -> None:
        root = self._cache.root
        if isinstance(root, LocalLocation) and needed > (free := root.free_bytes()):
            raise UsageError(
                f"{root} has {size(free)} free, and the {what} still to be encoded take {size(needed)}. "
                "Free some space, or change cache.path, cache.dtype or cache.captions. What is finished is kept."
            )

    def _collect(self, outcomes: list[Outcome], inventory: Inventory) -> Outcome:
        total = Outcome()
        for outcome in outcomes:
            total.shards += outcome.shards
            total.truncated += outcome.truncated
            total.damaged |= outcome.damaged
            total.failed |= outcome.failed
            total.thumbnails |= outcome.thumbnails
        inventory.add(total.shards)
        if not set(total.shards) <= set(inventory.shards):
            raise UsageError(
                f"Rank 0 cannot see the shards that other ranks wrote to {self._cache}. A network disk may show "
                "them late: run the same command again, or set cache.encode_on to rank0."
            )
        return total

    def _remember_damage(
        self, planned: list[_Planned], records: dict[Container, list[Record]], damaged: dict[str, str]
    ) -> None:
        """Note broken files in the index, so that later runs do not read them again."""
        problems: dict[Container, dict[str, str]] = {}
        for image, samples in planned:
            if problem := next(filter(None, (damaged.get(sample.keys["latent"][0]) for sample in samples)), None):
                problems.setdefault(image.container, {})[image.record.member] = problem
        for container, by_member in problems.items():
            marked = [r._replace(problem=by_member.get(r.member, r.problem)) for r in records[container]]
            self._scanner.correct(self._index, container, marked)
        self._index.save()


def _some_of_each_source(containers: list[Container]) -> list[Container]:
    by_source = [list(group) for _, group in groupby(containers, key=lambda container: container.root.source)]
    return [group[position] for group in by_source for position in (0, len(group) // 2, -1)]


def _drop_failures(
    kind: Input, planned: list[_Planned], inventory: Inventory, outcome: Outcome, skipped: list[Skipped]
) -> list[_Planned]:
    """The images whose entries of this input are all in the cache. The others are added to `skipped`."""
    kept, reasons = [], outcome.damaged | outcome.failed
    subject = "" if kind.fields[0] == "image" else f"its {kind.fields[0]} cannot be used: "
    for each in planned:
        if missing := next((key for key in each.keys(kind) if key not in inventory.entries), None):
            reason = reasons.get(missing, "it vanished while it was being read")
            skipped.append(Skipped(each.image.source, subject + reason))
        else:
            kept.append(each)
    return kept
