"""A build that takes many blocks, rounds and row groups gives what a build of one does."""

import shutil
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.processes import run_ranks
from tests.projects import encoded, photo, sets, write_files
from tests.seams import Seams
from trainer.base.digests import digest_list, digest_values
from trainer.cache.index import FileIndex, Record
from trainer.cache.keys import InputRecipe, KeySet, as_keys
from trainer.cache.layout import Cache
from trainer.cache.manifest import Recipe
from trainer.cache.manifest_writer import identify
from trainer.cache.samples import Sample, tabulate
from trainer.data.buckets import View
from trainer.families.inputs.latents import VaeLatent
from trainer.storage import LocalLocation

TINY_LIMITS = {"BLOCK_ROWS": 3, "ROW_GROUP_ROWS": 4, "ROUND_ITEMS": 2}
VARIED = ("data.flip=true", "data.extra_resolutions=[24]", "data.sources.0.mask=alpha", "data.max_skipped=0.5")
KEYS = st.sampled_from([digest_values(number) for number in range(3)])


def shrink_limits(seams):
    for module in [module for name, module in sys.modules.copy().items() if name.startswith("trainer.")]:
        for name in TINY_LIMITS.keys() & vars(module):
            seams.set(module, name, TINY_LIMITS[name])


def contents(project, *overrides):
    manifest = project.manifest(*overrides)
    tables = [manifest.table(name).to_pylist() for name in ("samples", "buckets", "keys", "texts", "thumbnails")]
    return manifest.marker.dataset, manifest.marker.prompts, manifest.skipped(), tables


def test_small_rounds_give_the_same_cache_and_load_an_encoder_once(project, seams):
    (see_through := photo(20).convert("RGBA")).putalpha(128)
    files = {"03-cut.jpg": encoded(photo(21), "JPEG")[:-300], "alpha.png": encoded(see_through), "alpha.txt": "a cat"}
    write_files(project.photos, files | {"copy.png": (project.photos / "01.png").read_bytes(), "copy.txt": "a copy"})
    project.set(*VARIED, "sample.every=1", "sample.prompts=[a cat, a new one]")
    whole, other = project.preprocess(), f"cache.path={project.folder}/other"
    assert [item.source.rpartition("/")[2] for item in whole.skipped] == ["03-cut.jpg"]

    loads = []
    seams.wrap(VaeLatent, "load", lambda load, *given: loads.append(given) or load(*given))
    shrink_limits(seams)
    in_rounds = project.preprocess(other)
    assert (in_rounds.images_encoded, in_rounds.captions_encoded) == (whole.images_encoded, whole.captions_encoded)
    assert len(loads) == 1 and len(list(project.folder.glob("other/shards/*/*"))) > whole.images_encoded / 2
    assert contents(project, other) == contents(project)
    inputs = [{name: own.inputs for name, (_, own) in project.samples(*where).items()} for where in ([], [other])]
    torch.testing.assert_close(*inputs, atol=1e-4, rtol=0)

    # The entries come from that manifest, and then in another order from the shards' headers.
    assert project.preprocess(other).manifest == in_rounds.manifest
    for folder in ("manifests", "names", "claims"):
        shutil.rmtree(project.folder / "other" / folder)
    assert project.preprocess(other).manifest == in_rounds.manifest


def note_progress(file):
    shrink_limits(seams := Seams())

    def note(phase):
        if phase.name in ("reading files", "encoding images") and not phase.shared:
            with file.open("a") as lines:
                print(phase.name, phase.done, sep=",", file=lines)

    seams.on_progress(note)


@pytest.mark.exhaustive
def test_another_rank_counts_on_through_the_rounds(project):
    file, other = project.folder / "progress", f"cache.path={project.folder}/other"
    run_ranks(project.file, "--phase", "preprocess", *sets(other), ranks=2, prepare=partial(note_progress, file))
    # Of eleven, in rounds of four, the second rank gets two, two and one.
    last = dict(line.split(",") for line in file.read_text().splitlines())
    assert last == {"reading files": "5", "encoding images": "5"}
    assert project.manifest(other).marker.dataset == project.identity()


def test_merging_the_index_keeps_the_newest_records_of_each_file(tmp_path, seams):
    shrink_limits(seams)
    cache, expected = Cache(LocalLocation(tmp_path)), {}
    for number in range(33):
        file, records = f"file {number % 5}", [Record(f"{member}.png", str(number)) for member in range(4)]
        (index := FileIndex.of_images(cache)).remember(file, "stamp", records)
        index.save()
        expected[file] = records
        assert {item.file: item.records for item in index.read()} == expected
    assert len(list(tmp_path.glob("index/*/*"))) == 1
    assert len(list(FileIndex.of_images(cache).read())) == 5


@st.composite
def samples(draw):
    views = (View(64, 64, 0, 0, 32, 32), View(64, 64, 0, 0, 32, 32, flipped=True))[: draw(st.integers(1, 2))]
    keys = {"latent": tuple(draw(KEYS) for _ in views), "text": (draw(KEYS), digest_values(None))}
    names = st.sampled_from(["a", "b", "é"])
    return Sample(views, keys, draw(st.integers(0, 2)), draw(st.sampled_from([0.1, 1.0])), (draw(names),), draw(names))


@given(st.lists(samples(), min_size=1, max_size=12))
def test_samples_are_ordered_and_identified_by_their_content(drawn):
    shared = {"family": "sdxl", "fingerprint": "", "precisions": ("fp32", "fp32")}
    inputs = {
        name: InputRecipe(name=name, fields=[field], **shared)
        for name, field in (("latent", "image"), ("text", "caption"))
    }
    recipe = Recipe(
        family="sdxl", inputs=inputs, resolution=32, bucket_step=8, max_aspect_ratio=4, background="", sources=[]
    )

    def identity(sample):
        views = tuple(zip(sample.keys["latent"], (view.geometry for view in sample.views), strict=True))
        return views, sample.keys["text"][:1], sample.repeats, sample.weight

    with Seams() as seams:
        shrink_limits(seams)
        dataset, order = identify(tabulate(drawn, recipe.inputs), recipe)
    expected = sorted(drawn, key=lambda sample: (identity(sample), sample.captions, sample.source))
    assert [drawn[number] for number in order] == expected
    assert dataset == digest_values(list(map(identity, expected)))


@given(st.lists(KEYS | st.just("")), st.lists(KEYS | st.just("")))
def test_a_key_set_numbers_its_keys_in_sorted_order(members, asked):
    numbers = {key: number for number, key in enumerate(sorted(set(members) - {""}))}
    assert KeySet(as_keys(members)).numbers_of(as_keys(asked)).tolist() == [numbers.get(key, -1) for key in asked]


@pytest.mark.parametrize("items", [[], [1], ["é", [1.0, None], {"b": True, "a": ()}]])
def test_a_list_has_one_digest_whether_or_not_it_is_built(items):
    assert digest_list(iter(items)) == digest_values(items)
