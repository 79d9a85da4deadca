"""A family's own input goes through the cache and the loop with no code of its own there."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.projects import CAPTIONS, pairs, photo
from trainer import families
from trainer.cache.reader import CacheReader
from trainer.commands.plan import forecast
from trainer.families.inputs import Input
from trainer.families.models.sd import SDXL


class Joint(Input):
    """Reads a caption together with its image, as an editing model's text encoder does."""

    name = "joint"
    fields = ("caption", "image")

    def shapes(self, sizes):
        return {"length": (1,), "left": (1,)}

    def encode(self, _, captions, images):
        lengths = [[-1.0 if caption is None else len(caption)] for caption in captions]
        return {"length": torch.tensor(lengths), "left": torch.tensor([[left_edge(image)] for image in images])}


class JointSDXL(SDXL):
    @property
    def conditions(self):
        return [self.text, Joint(self.components)]


def left_edge(image):
    return float(np.asarray(image)[:, 0].mean())


@pytest.fixture(autouse=True)
def joint_family(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", (JointSDXL,))


def test_an_input_that_reads_two_fields_is_keyed_by_both(project):
    assert project.encodes() == (11, len(CAPTIONS) + 11)
    assert project.encodes() == (0, 0)
    (image, _), (other, _) = pairs(project.photos)[:2]
    photo(99).save(image)
    assert project.encodes() == (1, 1), "the new image's latent and joint entry, and no text"
    other.with_suffix(".txt").write_text("a new caption")
    assert project.encodes() == (0, 2), "the new caption's text and joint entry, and no latent"
    planned = forecast(project.config(), 1)
    assert (planned.latent_bytes, planned.text_bytes) == CacheReader(project.manifest()).latent_and_text_bytes()


def test_each_batch_gets_the_entry_of_its_own_view_and_caption(project, passes):
    folder, image = project.empty_photos(), photo(0, (32, 32))
    image.save(folder / "a.png")
    (folder / "a.txt").write_text("red\nyellow")
    variants = ("data.flip=true", "data.sources.0.several_captions=true", "captions.dropout=0.3")
    project.train(*variants, "data.sources.0.repeats=8", "train.batch_size=8", "train.steps=8")

    edges = [left_edge(image), left_edge(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))]
    seen, pooled_by_length = set(), {}
    for inputs in (batch.inputs for _, batch in passes):
        for row, flipped in enumerate(inputs["view"]["geometry"][:, 6].tolist()):
            length, pooled = inputs["joint"]["length"][row].item(), inputs["text"]["pooled"][row]
            assert inputs["joint"]["left"][row].item() == pytest.approx(edges[flipped])
            assert torch.equal(pooled_by_length.setdefault(length, pooled), pooled), "both inputs see one caption"
            seen.add((flipped, length))
    assert seen == {(flipped, length) for flipped in (0, 1) for length in (len("red"), len("yellow"), -1)}
