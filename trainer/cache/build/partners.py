"""Folders whose files go with a source's images by their names, as masks and references do."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.sources import Container, list_source
from trainer.data.sources.finding import split_pattern


def list_partners(config: Config, index: int, path: str) -> list[Container]:
    """Every image in the folder, as a file of the source `index`."""
    as_source = SourceConfig(path=path, folder_repeats=False, include_all=True)
    data = config.data.model_copy(update={"sources": [as_source] * (index + 1)})
    listing = list_source(config.model_copy(update={"data": data}), index, only_images=True)
    return [container for container in listing.containers if container.kind == "image"]


def is_own_folder(config: Config, index: int, path: str) -> bool:
    folder, _ = split_pattern(config, config.data.sources[index].path)
    return config.locate(folder).address == config.locate(path).address


class ByStem:
    """Finds an image's partner by its path less the extension. `plain` takes a mark such as `_mask` off a name."""

    def __init__(
        self, files: Iterable[Container], images: Iterable[tuple[Container, str]], plain: Callable[[str], str | None]
    ) -> None:
        own = {stem_of(file): file for file in files}
        self._files = {(source, plain(name) or name): file for (source, name), file in own.items()} | own
        # Other trainers pair by the base name alone, which is safe where only one image and one partner have it.
        namesakes = Counter(stem_of(*image, base=True) for image in images)
        by_base: dict[tuple[int, str], list[Container]] = {}
        for (source, name), file in own.items():
            by_base.setdefault((source, PurePosixPath(plain(name) or name).name), []).append(file)
        self._by_base = {name: file for name, (file, *others) in by_base.items() if namesakes[name] == 1 and not others}

    def find(self, container: Container, member: str) -> Container | None:
        return self._files.get(stem_of(container, member)) or self._by_base.get(stem_of(container, member, base=True))


def stem_of(container: Container, member: str = "", *, base: bool = False) -> tuple[int, str]:
    """The image's source number, and its path in that source, or its `base` name, without the extension."""
    path = PurePosixPath(member or container.path or container.root.label.rpartition("/")[2])
    return container.root.source, path.stem if base else str(path.with_suffix(""))
