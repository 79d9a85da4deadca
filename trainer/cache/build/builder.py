"""Filling the cache. The leader lists, plans and commits; every rank of the crew hashes and encodes a share."""

import logging
from collections import Counter
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from trainer import activity
from trainer.cache.build import planning
from trainer.cache.build.encoding import CaptionJob, Encoder, Outcome
from trainer.cache.build.inventory import Inventory
from trainer.cache.build.parts import FinishedJobs, JobPart
from trainer.cache.build.pixels import ImageJob, reading_threads
from trainer.cache.build.planning import Plan, SourceImage
from trainer.cache.build.samples import SampleBuilder, jobs_for
from trainer.cache.build.scanning import Scanner
from trainer.cache.claims import record_claim
from trainer.cache.index import FileIndex, Record
from trainer.cache.keys import Encoders
from trainer.cache.layout import Cache
from trainer.cache.manifest import Recipe, Sample, commit_manifest
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.visibility import ranks_sharing
from trainer.cluster.worker_pool import Task, WorkerPool
from trainer.config import Config
from trainer.data.sources import Container, Listing
from trainer.digests import digest_values
from trainer.errors import UsageError
from trainer.families import Family
from trainer.families.base import DTYPES
from trainer.results import PreprocessResult, Skipped
from trainer.storage import LocalLocation
from trainer.text import count, name_some, size

log = logging.getLogger(__name__)


def fill_cache(config: Config, family: Family, control: ControlPlane, part: JobPart | None = None) -> PreprocessResult:
    leader_only = config.cache.encode_on == "rank0"
    threads = reading_threads(config, 1 if leader_only else control.ranks_on_this_host)
    scanner, encoder = Scanner(config, threads), Encoder(config, family, control.device, threads)
    tasks: list[Task] = [
        scanner.stamps,
        scanner.scan,
        encoder.fingerprints,
        encoder.encode_images,
        encoder.encode_captions,
    ]
    workers = WorkerPool(control, tasks, [0] if leader_only else ranks_sharing(control, Cache.of(config).root))
    if not leader_only and workers.size < control.size:
        log.info("Only %d of %d ranks see rank 0's cache, so only they fill it", workers.size, control.size)

    def lead() -> PreprocessResult:
        builder = _Builder(config, family, workers, scanner, encoder)
        return builder.build_part(part) if part else builder.build()

    return workers.work(lead, PreprocessResult)


class _Planned(NamedTuple):
    picture: SourceImage
    samples: list[Sample]

    @property
    def image_keys(self) -> list[str]:
        return [key for sample in self.samples for key in sample.image_keys]


class _Builder:
    def __init__(self, config: Config, family: Family, workers: WorkerPool, scanner: Scanner, encoder: Encoder) -> None:
        self._config, self._family, self._workers = config, family, workers
        self._scanner, self._encoder = scanner, encoder
        self._cache = Cache.of(config)
        self._shapes = planning.choose_shapes(config, family)
        self._images_encoded = self._captions_encoded = 0

    def build(self) -> PreprocessResult:
        config = self._config
        listing = planning.list_sources(config)
        plan, records = self._plan(listing)
        planning.check_skips(config, len(plan.images), plan.skipped)
        planning.check_captions(config, plan, listing)
        samples, inventory = self._encode(plan, records)
        planning.check_skips(config, len(plan.images), plan.skipped)
        planning.report(plan)

        with activity.phase("writing the manifest"):
            inventory.check_still_there()
            prompts = [key for key in self._prompts if key in inventory.entries]
            contents = (samples, plan.skipped, inventory.entries, inventory.shards, prompts)
            manifest = commit_manifest(self._cache, config.cache.name, self._recipe, *contents)
            record_claim(config, "preprocess", manifest.id)
        buckets = count(
            len({(view.height, view.width) for picture in plan.images for view, *_ in picture.views}), "bucket"
        )
        log.info("Cache %s: %s in %s; %s", self._cache, count(len(samples), "sample"), buckets, self._work_done)
        return self._result(plan, manifest.id)

    def build_part(self, part: JobPart) -> PreprocessResult:
        """Encode one job's images. The last job to finish goes on to commit, which by then costs a listing."""
        config = self._config
        what = digest_values(config.cache.name, self._recipe.model_dump(), part.total)
        finished = FinishedJobs(self._cache.parts / what, part)
        finished.begin()
        listing = planning.list_sources(config)
        plan, records = self._plan(Listing(part.of_files(listing.containers), masks=listing.masks))
        plan.images = part.of_images(plan.images, files=len(listing.containers))
        self._encode(plan, records)
        if unfinished := finished.finish():
            others = name_some([f"{number or part.total}/{part.total}" for number in unfinished])
            log.info("This job has %s. The last of %s to finish commits the manifest.", self._work_done, others)
            return self._result(plan, None)
        result = self.build()
        finished.clear()
        return result

    def _plan(self, listing: Listing) -> tuple[Plan, dict[Container, list[Record]]]:
        self._index = FileIndex.of_images(self._cache)
        if blind := self._workers.mismatched_ranks(self._scanner.stamps, _some_of_each_source(listing.containers)):
            log.info("These ranks do not see rank 0's files, so they only wait: %s", name_some(list(map(str, blind))))
            self._workers.dismiss(blind)
        records = self._scanner.scan_changed(listing.containers + listing.masks, self._index, self._workers)
        return planning.plan_images(self._config, self._shapes, listing, records), records

    def _encode(self, plan: Plan, records: dict[Container, list[Record]]) -> tuple[list[Sample], Inventory]:
        """Returns the samples that are now in the cache. The others' pictures move to the plan's skips."""
        sample_builder, unconditional = SampleBuilder(self._config, self._encoders), self._encoders.text_key(None)
        planned = [_Planned(picture, sample_builder.samples_of(picture)) for picture in plan.images]

        def captions_of(some: list[_Planned]) -> dict[str, str | None]:
            firsts = [each.samples[0] for each in some if self._config.cache.captions]  # the others have the same
            own = {key: text for s in firsts for key, text in zip(s.text_keys, s.captions, strict=True)}
            return {unconditional: None, **self._prompts, **own}

        text_keys = set(captions_of(planned))
        inventory = Inventory(self._config, {key for each in planned for key in each.image_keys} | text_keys)
        images = self._encode_images(planned, inventory)
        self._remember_damage(planned, records, images.damaged)
        encoded = [each for each in planned if all(key in inventory.entries for key in each.image_keys)]
        texts = self._encode_captions(captions_of(encoded), inventory)
        if unconditional in texts.failed:
            raise UsageError(f"The empty prompt cannot be used: {texts.failed[unconditional]}.")
        self._images_encoded += images.encoded
        self._captions_encoded += texts.encoded
        return _drop_failures(plan, planned, text_keys, inventory, images, texts), inventory

    def _result(self, plan: Plan, manifest: str | None) -> PreprocessResult:
        return PreprocessResult(
            len(plan.images), self._images_encoded, self._captions_encoded, sorted(plan.skipped), manifest
        )

    @property
    def _work_done(self) -> str:
        return f"encoded {count(self._images_encoded, 'image')} and {count(self._captions_encoded, 'caption')}"

    @property
    def _prompts(self) -> dict[str, str]:
        """Those that training draws, by their keys."""
        sample = self._config.sample
        texts = [*sample.prompts, sample.negative_prompt] if sample.every and not self._config.lora.text_encoder else []
        return {self._encoders.text_key(text): text for text in texts if text is not None}

    @property
    def _recipe(self) -> Recipe:
        return planning.write_recipe(self._config, self._shapes, self._encoders)

    @cached_property
    def _encoders(self) -> Encoders:
        index = FileIndex.of_models(self._cache)
        encoders = Encoders.of(self._config, self._family, index)
        index.save()
        return encoders

    def _encode_images(self, planned: list[_Planned], inventory: Inventory) -> Outcome:
        missing: dict[str, ImageJob] = {}
        for picture, samples in (each for each in planned if not all(k in inventory.entries for k in each.image_keys)):
            for job in jobs_for(picture, samples):
                if job.key not in inventory.entries:
                    missing.setdefault(job.key, job)
        jobs = list(missing.values())
        sizes = Counter((job.view.height, job.view.width) for job in jobs if job.use == "pixels")
        self._check_disk_space(sum(self._family.latent_values(*size) * n for size, n in sizes.items()), "images")
        self._check_same_weights(["vae"] if jobs else [])
        with activity.phase("encoding images", len(missing), shared=True):
            return self._collect(self._workers.map_shares(self._encoder.encode_images, jobs), inventory)

    def _encode_captions(self, captions: dict[str, str | None], inventory: Inventory) -> Outcome:
        jobs = [CaptionJob(key, captions[key]) for key in sorted(captions) if key not in inventory.entries]
        self._check_disk_space(self._family.text_values([job.caption or "" for job in jobs]), "captions")
        self._check_same_weights(self._family.text_components if jobs else [])
        with activity.phase("encoding captions", len(jobs), shared=True):
            outcome = self._collect(self._workers.map_shares(self._encoder.encode_captions, jobs), inventory)
        # The unconditional embedding is not one of the user's captions.
        outcome.encoded -= sum(job.caption is None and job.key in inventory.entries for job in jobs)
        if outcome.truncated:
            log.warning("The text encoder reads only the start of %s.", count(outcome.truncated, "over-long caption"))
        return outcome

    def _check_disk_space(self, values: int, what: str) -> None:
        precisions, root = self._encoders.precisions, self._cache.root
        needed = values * DTYPES[precisions.stored_latents if what == "images" else precisions.stored_text].itemsize
        if isinstance(root, LocalLocation) and needed > (free := root.free_bytes()):
            raise UsageError(
                f"{root} has {size(free)} free, and the {what} still to be encoded take {size(needed)}. "
                "Free some space, or change cache.path, cache.dtype or cache.captions. What is finished is kept."
            )

    def _check_same_weights(self, components: list[str]) -> None:
        """Or a rank would store its own encoder's output under the keys of the leader's."""
        if others := self._workers.mismatched_ranks(self._encoder.fingerprints, components):
            raise UsageError(
                f"The {' or '.join(components)} at {self._config.model.path} differs between rank 0 and rank "
                f"{others[0]}. Give every host the same model."
            )

    def _collect(self, outcomes: list[Outcome], inventory: Inventory) -> Outcome:
        total = Outcome()
        for outcome in outcomes:
            total.shards += outcome.shards
            total.encoded += outcome.encoded
            total.truncated += outcome.truncated
            total.damaged |= outcome.damaged
            total.failed |= outcome.failed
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
        """So that a broken file is not read again by every later run."""
        problems: dict[Container, dict[str, str]] = {}
        for picture, samples in planned:
            if problem := damaged.get(samples[0].variants[0].latent_key):
                problems.setdefault(picture.container, {})[picture.record.member] = problem
        for container, by_member in problems.items():
            marked = [r._replace(problem=by_member.get(r.member, r.problem)) for r in records[container]]
            self._scanner.correct(self._index, container, marked)
        self._index.save()


def _some_of_each_source(containers: list[Container]) -> list[Container]:
    by_source = [list(group) for _, group in groupby(containers, key=lambda container: container.root.source)]
    return [group[position] for group in by_source for position in (0, len(group) // 2, -1)]


def _drop_failures(
    plan: Plan, planned: list[_Planned], text_keys: set[str], inventory: Inventory, images: Outcome, texts: Outcome
) -> list[Sample]:
    """Moves what could not be encoded from the plan's pictures to its skips, and returns the samples that remain."""
    reasons = (
        images.damaged
        | images.failed
        | {key: f"its caption cannot be used: {why}" for key, why in texts.failed.items()}
    )
    kept = []
    for each in planned:
        needed = (*each.image_keys, *text_keys.intersection(each.samples[0].text_keys))
        if lacking := [key for key in needed if key not in inventory.entries]:
            reason = reasons.get(lacking[0], "it vanished while it was being read")
            is_mask = any(lacking[0] == variant.mask_key for sample in each.samples for variant in sample.variants)
            plan.skipped.append(Skipped(each.picture.source, "its mask cannot be used: " * is_mask + reason))
        else:
            kept.append(each)
    plan.images = [each.picture for each in kept]
    return [sample for each in kept for sample in each.samples]
