"""Filling the cache. The leader lists, plans and commits; every rank of the crew hashes and encodes a share."""

import logging
from itertools import groupby

from trainer import activity
from trainer.cache import planning
from trainer.cache.encoding import CaptionJob, Encoder, ImageJob, Outcome, WantedLatent
from trainer.cache.index import FileIndex, Record
from trainer.cache.inventory import Inventory
from trainer.cache.keys import Encoders
from trainer.cache.layout import Cache
from trainer.cache.manifest import Sample, commit_manifest
from trainer.cache.planning import Picture, Plan
from trainer.cache.scanning import Scanner
from trainer.cluster.crew import Crew
from trainer.cluster.team import Team
from trainer.concurrency import usable_cores
from trainer.config import Config
from trainer.data.sources import Container
from trainer.errors import UsageError
from trainer.families import Family
from trainer.results import PreprocessResult, Skipped
from trainer.text import count

log = logging.getLogger(__name__)

_MAX_DECODING_THREADS = 16


def fill_cache(config: Config, family: Family, team: Team) -> PreprocessResult:
    leader_only = config.cache.encode_on == "rank0"
    threads = min(max(usable_cores() // (1 if leader_only else team.ranks_on_this_host), 2), _MAX_DECODING_THREADS)
    scanner, encoder = Scanner(config, threads), Encoder(config, family, team.device, threads)
    crew = Crew(team, [scanner.scan, encoder.encode_images, encoder.encode_captions], leader_only=leader_only)
    return crew.work(lambda: _Builder(config, family, crew, scanner, encoder).build(), PreprocessResult)


class _Builder:
    def __init__(self, config: Config, family: Family, crew: Crew, scanner: Scanner, encoder: Encoder) -> None:
        self._config, self._family, self._crew = config, family, crew
        self._scanner, self._encoder = scanner, encoder
        self._cache = Cache.of(config)
        self._index = FileIndex.of_images(self._cache)

    def build(self) -> PreprocessResult:
        config = self._config
        shapes = planning.choose_shapes(config, self._family)
        listing = planning.list_sources(config)
        records = self._scanner.scan_changed(listing.containers, self._index, self._crew)
        plan = planning.plan_pictures(config, shapes, listing, records)
        planning.check_skips(config, len(plan.pictures), plan.skipped)
        planning.check_captions(plan, listing)

        encoders = self._fingerprint_encoders()
        samples = [self._sample(picture, encoders) for picture in plan.pictures]
        captions: dict[str, str | None] = {encoders.text_key(None): None} | {s.text_key: s.caption for s in samples}
        inventory = Inventory(self._cache, config.cache.name, {s.latent_key for s in samples} | set(captions))

        images = self._encode_images(plan, samples, inventory)
        self._remember_damage(plan, samples, records, images.damaged)
        needed = {encoders.text_key(None)} | {s.text_key for s in samples if s.latent_key in inventory.entries}
        texts = self._encode_captions({key: captions[key] for key in needed}, inventory)
        samples = _drop_failures(plan, samples, inventory, images, texts)
        planning.check_skips(config, len(samples), plan.skipped)
        if encoders.text_key(None) in texts.failed:
            raise UsageError(f"The empty prompt cannot be used: {texts.failed[encoders.text_key(None)]}.")
        planning.report(plan)

        with activity.phase("writing the manifest"):
            recipe = planning.write_recipe(config, shapes, encoders)
            manifest = commit_manifest(
                self._cache, config.cache.name, recipe, samples, plan.skipped, inventory.entries, inventory.shards
            )
        result = PreprocessResult(len(samples), images.encoded, texts.encoded, sorted(plan.skipped), manifest.id)
        log.info(
            "Cache %s: %s in %s; encoded %s and %s",
            self._cache,
            count(len(samples), "sample"),
            count(len({(s.view.height, s.view.width) for s in samples}), "bucket"),
            count(images.encoded, "image"),
            count(texts.encoded, "caption"),
        )
        return result

    def _fingerprint_encoders(self) -> Encoders:
        index = FileIndex.of_models(self._cache)
        encoders = Encoders.of(self._config, self._family, index)
        index.save()
        return encoders

    def _sample(self, picture: Picture, encoders: Encoders) -> Sample:
        record, caption = picture.record, picture.caption or ""
        background = self._config.data.background if record.transparent else None
        latent_key = encoders.latent_key(record.digest, picture.view, background)
        return Sample(latent_key, encoders.text_key(caption), picture.repeats, picture.view, caption, picture.source)

    def _encode_images(self, plan: Plan, samples: list[Sample], inventory: Inventory) -> Outcome:
        missing: dict[str, Picture] = {}
        for picture, sample in zip(plan.pictures, samples, strict=True):
            if sample.latent_key not in inventory.entries:
                missing.setdefault(sample.latent_key, picture)
        jobs = [
            ImageJob(container, [WantedLatent(key, p.record.member, p.record.digest, p.view) for key, p in group])
            for container, group in groupby(missing.items(), key=lambda item: item[1].container)
        ]
        with activity.phase("encoding images", len(missing), shared=True):
            return self._collect(self._crew.share_out(self._encoder.encode_images, jobs), inventory)

    def _encode_captions(self, captions: dict[str, str | None], inventory: Inventory) -> Outcome:
        jobs = [CaptionJob(key, captions[key]) for key in sorted(captions) if key not in inventory.entries]
        with activity.phase("encoding captions", len(jobs), shared=True):
            outcome = self._collect(self._crew.share_out(self._encoder.encode_captions, jobs), inventory)
        # The unconditional embedding is not one of the user's captions.
        outcome.encoded -= sum(job.caption is None and job.key in inventory.entries for job in jobs)
        if outcome.truncated:
            log.warning("The text encoder reads only the start of %s.", count(outcome.truncated, "over-long caption"))
        return outcome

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
                f"Rank 0 cannot see the shards that other ranks wrote to {self._cache}. "
                "Put cache.path on storage that all hosts share."
            )
        return total

    def _remember_damage(
        self, plan: Plan, samples: list[Sample], records: dict[Container, list[Record]], damaged: dict[str, str]
    ) -> None:
        """So that a broken file is not read again by every later run."""
        problems: dict[Container, dict[str, str]] = {}
        for picture, sample in zip(plan.pictures, samples, strict=True):
            if sample.latent_key in damaged:
                problems.setdefault(picture.container, {})[picture.record.member] = damaged[sample.latent_key]
        for container, by_member in problems.items():
            marked = [r._replace(problem=by_member.get(r.member, r.problem)) for r in records[container]]
            self._scanner.remember(self._index, container, marked)
        self._index.save()


def _drop_failures(
    plan: Plan, samples: list[Sample], inventory: Inventory, images: Outcome, texts: Outcome
) -> list[Sample]:
    """Moves what could not be encoded from the plan's pictures to its skips, and returns the samples that remain."""
    reasons = (
        images.damaged
        | images.failed
        | {key: f"its caption cannot be used: {why}" for key, why in texts.failed.items()}
    )
    kept = []
    for picture, sample in zip(plan.pictures, samples, strict=True):
        if lacking := [key for key in (sample.latent_key, sample.text_key) if key not in inventory.entries]:
            plan.skipped.append(Skipped(sample.source, reasons.get(lacking[0], "it vanished while it was being read")))
        else:
            kept.append((picture, sample))
    plan.pictures = [picture for picture, _ in kept]
    return [sample for _, sample in kept]
