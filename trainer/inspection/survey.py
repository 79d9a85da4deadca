"""What a config's sources hold, found by the very code that fills the cache."""

from trainer.cache.build import planning
from trainer.cache.build.pixels import reading_threads
from trainer.cache.build.scanning import Scanner
from trainer.cache.index import FileIndex
from trainer.cache.layout import Cache
from trainer.config import Config
from trainer.families import Family


def survey(config: Config, family: Family) -> planning.Plan:
    """Scan the sources. The hashes stay in the cache's index, so that preprocessing need not compute them again."""
    shapes, listing = planning.choose_shapes(config, family), planning.list_sources(config)
    scanner = Scanner(config, reading_threads(config, ranks_on_host=1))
    index = FileIndex.of_images(Cache.of(config))
    records = scanner.scan_changed(listing.containers + listing.masks, index, workers=None)
    plan = planning.plan_images(config, shapes, listing, records)
    planning.check_skips(config, len(plan.images), plan.skipped)
    planning.check_captions(config, family, plan, listing)
    return plan
