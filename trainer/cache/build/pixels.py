"""The pixels of planned images, read and decoded on threads ahead of whoever uses them."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

from PIL import Image

from trainer import activity
from trainer.concurrency import map_ahead, usable_cores
from trainer.config import Config
from trainer.data.buckets import View
from trainer.data.images import render, render_mask
from trainer.data.sources import Container, ImagePart, read_parts
from trainer.data.sources.hub import is_hub_id
from trainer.digests import digest_bytes
from trainer.storage import is_url

_MAX_THREADS = 16


class ImageJob(NamedTuple):
    key: str
    container: Container
    member: str
    digest: str
    view: View
    use: Literal["pixels", "alpha mask", "grey mask"] = "pixels"


Rendered = Image.Image | OSError | ValueError
"""A ValueError is for good. After an OSError, another try may succeed."""


def reading_threads(config: Config, ranks_on_host: int) -> int:
    threads = min(max(usable_cores() // ranks_on_host, 2), _MAX_THREADS)
    is_remote = any(is_url(source.path) or is_hub_id(source.path) for source in config.data.sources)
    return _MAX_THREADS if is_remote else threads  # these mostly wait


def render_all(
    jobs: list[ImageJob], config: Config, *, threads: int, ahead: int
) -> Iterator[tuple[ImageJob, Rendered]]:
    """The jobs of one container should be neighbours, so that it is read once."""
    jobs = sorted(jobs, key=lambda job: job.use == "grey mask")  # their files would come between a shard's images
    return map_ahead(partial(_render, config.data.background), _with_parts(jobs, config), threads=threads, ahead=ahead)


def _with_parts(jobs: list[ImageJob], config: Config) -> Iterator[tuple[ImageJob, ImagePart | None]]:
    for container, group in groupby(jobs, key=lambda job: job.container):
        waiting: dict[str, list[ImageJob]] = {}
        for job in group:
            waiting.setdefault(job.member, []).append(job)
        for part in read_parts(container, config, only=set(waiting)):
            activity.current().advance(0)
            if isinstance(part, ImagePart):
                yield from ((job, part) for job in waiting.pop(part.member, []))
            if not waiting:
                break
        yield from ((job, None) for unfound in waiting.values() for job in unfound)


def _render(background: str, item: tuple[ImageJob, ImagePart | None]) -> tuple[ImageJob, Rendered]:
    job, part = item
    try:
        data = part.read() if part else b""
        if digest_bytes(data) != job.digest:  # else new pixels would be stored under the old key
            raise OSError("it changed while it was being read")
        if job.use != "pixels":
            return job, render_mask(data, job.view, is_alpha=job.use == "alpha mask")
        return job, render(data, job.view, background)
    except (OSError, ValueError) as error:
        return job, error
