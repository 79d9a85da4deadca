"""What a folder would be trained as, found without a model."""

from tests.projects import encoded, photo, write_files
from trainer.cache.index import FileIndex
from trainer.cache.layout import Cache
from trainer.cache.plan import planning
from trainer.cache.plan.scanning import Scanner
from trainer.config import Config

PNG = encoded(photo(0, (16, 16)))


class Folder:
    """A data set in `path`. Its `config`, `listing` and `plan` are those of the last call."""

    def __init__(self, parent):
        self.path, self.output = parent / "data", parent / "out"

    def write(self, files):
        write_files(self.path, files)

    def list(self, inner="", *, more=(), captions=None, **keys):
        data = {"sources": [{"path": str(self.path / inner), **keys}, *more]}
        self.config = Config(output_dir=str(self.output), model={"path": "unused"}, data=data, captions=captions or {})
        self.listing = planning.list_sources(self.config)
        return self.listing

    def captions(self, inner="", **keys):
        listing = self.list(inner, **keys)
        index = FileIndex.of_images(Cache.of(self.config))
        records = Scanner(self.config, 1).scan_changed(listing.files, index, None)
        self.plan = planning.plan_images(self.config, planning.Shapes(16, 8, 4), listing, records)
        return {self._relative(image.source): image.caption for image in self.plan.images}

    @property
    def left_out(self):
        return {item.what: [*map(self._relative, item.names)] for item in self.listing.left_out}

    def _relative(self, name):
        return name.removeprefix(f"{self.path}/")
