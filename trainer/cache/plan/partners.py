"""Folders whose files go with a source's images by their names, as masks and references do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import PurePosixPath

from trainer.config import Config
from trainer.config.schema import SourceConfig
from trainer.data.sources import Container, FindFiles, list_source
from trainer.data.sources.endings import owner_names
from trainer.data.sources.finding import folders_inside, split_pattern
from trainer.data.sources.splits import splits_named


def list_partners(config: Config, index: int, path: str, find: FindFiles) -> list[Container]:
    """Every image in the folder, as a file of the source `index`. The source's own folder within it is left out."""
    as_source = SourceConfig(path=path, folder_repeats=False, include_all=True)
    data = config.data.model_copy(update={"sources": [as_source] * (index + 1)})
    listing = list_source(config.model_copy(update={"data": data}), index, find, only_images=True)
    own = folders_inside(config, config.locate(path), [split_pattern(config, config.data.sources[index].path)[0]])
    return [file for file in listing.containers if file.kind == "image" and not file.path.startswith(own)]


def is_own_folder(config: Config, index: int, path: str) -> bool:
    folder, _ = split_pattern(config, config.data.sources[index].path)
    return config.locate(folder).address == config.locate(path).address


class ByStem:
    """Finds an image's partner by its path less the extension. `plain` takes a mark such as `_mask` off a name."""

    def __init__(
        self, files: Iterable[Container], images: Iterable[tuple[Container, str]], plain: Callable[[str], str | None]
    ) -> None:
        self._exact, self._unmarked, self._by_base = (
            defaultdict[tuple[int, str], list[Container]](list) for _ in range(3)
        )
        for file in files:
            source, name = stem_of(file)
            self._exact[source, name].append(file)
            self._unmarked[source, unmarked := plain(name) or name].append(file)
            self._by_base[source, PurePosixPath(unmarked).name].append(file)
        self._namesakes = Counter(stem_of(*image, base=True) for image in images)

    def find(self, container: Container, member: str) -> list[Container]:
        """The files that fit the image best. Several of them leave its partner in doubt."""
        source, stem = stem_of(container, member)
        for name, files in product(owner_names(stem), (self._exact, self._unmarked)):
            if found := files.get((source, name)):
                return found
        # Other trainers pair by the base name alone, which is safe where only one image and one partner have it.
        found = self._by_base.get(base := stem_of(container, member, base=True), [])
        is_safe = len(found) == self._namesakes[base] == 1 and splits_named(found[0].path) <= splits_named(stem)
        return found if is_safe else []


def stem_of(container: Container, member: str = "", *, base: bool = False) -> tuple[int, str]:
    """The image's source number, and its path in that source, or its `base` name, without the extension."""
    path = PurePosixPath(member or container.path or container.root.label.rpartition("/")[2])
    return container.root.source, path.stem if base else str(path.with_suffix(""))
