"""The cache encodes exactly what has changed, and stands on its own."""

import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.projects import assert_identical_runs, edit_weights, encoded, photo, rarely
from tests.seams import Seams
from trainer import UsageError
from trainer.cache.crops import Crop
from trainer.cache.keys import InputRecipe
from trainer.data.buckets import View

LATENT = InputRecipe(name="latent", family="sdxl", fields=["image"], fingerprint="vae", precisions=["fp32", "fp32"])
TEXT = InputRecipe(name="text", family="sdxl", fields=["caption"], fingerprint="text", precisions=["fp32", "fp32"])


def latent_key(digest, view, background):
    return LATENT.key(*Crop(None, "", digest, view, "pixels", background).content)


@pytest.fixture
def project(project):
    """Two steps of six images read the whole data set."""
    return project.set("train.steps=2", "train.global_batch_size=6")


def nudge(tensors):
    next(iter(tensors.values())).view(-1)[0] += 0.01


def test_each_change_costs_exactly_its_own_encodes(project):
    assert project.encodes() == (11, 5)
    before = project.samples()

    replaced = project.photos / "01.png"
    replaced.write_bytes(encoded(photo(1), compress_level=0))
    project.preprocess()
    status = replaced.stat()
    replaced.write_bytes(encoded(photo(99), compress_level=0))
    os.utime(replaced, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert replaced.stat().st_size == status.st_size
    assert project.encodes() == (1, 0), "replaced in place, with the same name, size and time"
    assert not torch.equal(
        project.samples()["01.png"][1].inputs["latent"]["mean"], before["01.png"][1].inputs["latent"]["mean"]
    )

    (project.photos / "02.txt").write_text("a teapot")
    assert project.encodes() == (0, 1)
    assert project.samples()["02.jpg"][0] == "a teapot"

    photo(100).save(project.photos / "new.png")
    (project.photos / "new.txt").write_text("berries")
    assert project.encodes() == (1, 0)

    identity = project.identity()
    for suffix in (".jpg", ".txt"):
        (project.photos / f"04{suffix}").rename(project.photos / f"more/renamed{suffix}")
    moved = f"data.sources.0.path={project.photos.rename(project.folder / 'moved')}"
    assert project.encodes(moved, "optimizer.lr=0.5", "train.precision=bf16", "data.background=black") == (0, 0)
    assert project.identity(moved) == identity

    model, other = project.own_model()
    assert project.encodes(moved, other) == (0, 0)
    edit_weights(model / "vae", nudge)
    assert project.encodes(moved, other) == (12, 0)
    edit_weights(model / "text_encoder_2", nudge)
    assert project.encodes(moved, other) == (0, 6)
    assert project.encodes(moved, other, "cache.vae_dtype=bf16") == (12, 0)


@pytest.mark.parametrize("name", ["sdxl", rarely("flux2-klein"), rarely("qwen-image")])
def test_only_images_larger_than_a_tile_are_tiled_and_come_out_alike(family_project, name):
    project, widths = family_project(name), []
    settings = ("data.resolution=64", "data.bucket_step=16", "cache.name=tiles")
    project.preprocess(*settings)
    whole = project.samples(*settings)

    def note_width(layer, inputs):
        if getattr(layer, "in_channels", None) == 3 and hasattr(layer, "kernel_size"):
            widths.append(max(inputs[0].shape[-2:]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note_width):
        assert project.encodes(*settings, "cache.vae_tile=64") == (6, 0), "five of the eleven are 64 px squares"
    assert max(widths) == 64
    for file, (_, sample) in project.samples(*settings).items():
        tiled, plain = sample.inputs["latent"]["mean"].flatten(), whole[file][1].inputs["latent"]["mean"].flatten()
        assert torch.cosine_similarity(tiled, plain, dim=0) > 0.9


def test_an_unchanged_data_set_costs_a_listing(project, seams, phases):
    (project.photos / "broken.jpg").write_bytes(encoded(photo(0), "JPEG")[:-300])
    first = project.preprocess()
    project.preprocess("data.resolution=16", "output_dir=elsewhere")
    assert {"loading vae", "hashing vae"} <= set(phases)
    phases.clear()
    opened = []
    seams.on_open(lambda file, _: opened.append(str(file)))
    again = project.preprocess()
    assert not [name for name in phases if name.startswith(("loading", "hashing"))]
    assert (again.manifest, again.skipped) == (first.manifest, first.skipped)
    assert opened
    assert not [name for name in opened if "photos" in name or "shards/" in name]


def test_a_moved_cache_trains_without_sources_vae_or_text_encoders(project):
    whole = project.train(into="whole")
    model, bare = project.own_model()
    for name in ("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"):
        shutil.rmtree(model / name)
    shutil.rmtree(project.photos)
    moved = f"cache.path={shutil.copytree(project.cache, project.folder / 'copy')}"
    shutil.rmtree(project.cache)
    assert_identical_runs(whole, project.train(bare, moved, preprocess=False), 2)
    assert_identical_runs(whole, project.train(bare, moved, "data=", into="no-data", preprocess=False), 2)


def test_training_refuses_a_cache_that_is_incomplete_or_made_for_something_else(project):
    def refusal(*overrides):
        with pytest.raises(UsageError) as error:
            project.train(*overrides, preprocess=False)
        return str(error.value)

    assert "is empty or absent" in refusal()
    project.preprocess()
    assert "data.resolution 32, but this config has 16" in refusal("data.resolution=16")
    project.preprocess("data.background=black", "cache.name=black")
    assert "data.background black, but this config has white" in refusal("cache.name=black")
    assert "data.sources" in refusal("data.sources.0.path=other")
    assert "no data set `other` (cache.name), only black, default" in refusal("cache.name=other")
    model, other = project.own_model()
    edit_weights(model / "text_encoder", nudge)
    edit_weights(model / "vae", nudge)
    assert "other weights of the VAE" in refusal(other)
    assert "other weights of the text encoders" in refusal(other)
    shard = next(project.cache.glob("shards/*/*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"1 shard missing or cut short, such as {shard}" in refusal()
    shutil.rmtree(project.cache / "names")
    assert "preprocessing has not finished" in refusal()


def test_configs_share_one_cache_with_or_without_names_of_their_own(project, caplog):
    project.preprocess()
    assert project.encodes("data.resolution=16", "output_dir=small") == (11, 0)
    subfolder = f"data.sources.0.path={project.photos / 'more'}"
    assert project.encodes("cache.name=part", subfolder, "output_dir=part") == (0, 0)
    assert project.manifest("cache.name=part").marker.samples == 4
    first = project.train(preprocess=False)
    assert "made for another config, so an earlier one is used" in caplog.text
    assert_identical_runs(first, project.train(into="again"), 2)


def test_a_latent_that_is_not_finite_is_never_stored(project):
    def overflow_on_tall_images(encode, _, pixels):
        (output := encode()).latent_dist.mean.mul_(1e30 if pixels.shape[2] > pixels.shape[3] else 1)
        return output

    with Seams() as seams:
        seams.around_vae(overflow_on_tall_images)
        result = project.preprocess("cache.dtype=fp16")
    assert [(item.source[-6:], "not finite" in item.reason) for item in result.skipped] == [("10.jpg", True)]
    assert project.encodes("cache.dtype=fp16") == (1, 0)


def test_the_vae_stays_in_fp32_when_everything_else_is_fp16(project, seams):
    seen = set()
    seams.around_vae(lambda encode, vae, _: seen.add(vae.dtype) or encode())
    model, own = project.own_model()
    edit_weights(model / "vae", lambda tensors: tensors.update({name: t.half() for name, t in tensors.items()}))
    project.train(own, "train.precision=fp16", "cache.dtype=fp16", "train.steps=1")
    assert seen == {torch.float32}
    with pytest.raises(UsageError, match=r"cache\.vae_dtype should be 'fp32' or 'bf16'"):
        project.config("cache.vae_dtype=fp16")


def test_keys_are_pinned():
    """Were they to change, every released cache would be encoded again."""
    assert latent_key("digest", View(600, 800, 0, 3, 24, 32), "white") == "75e449660665bac99cc14d583de0c683"
    assert TEXT.key("une théière") == "3f2ea83735acd94ed4e0c72b34663ba2"


latent_inputs = st.tuples(
    st.text("01", max_size=2), st.builds(View, *[st.integers(0, 1)] * 6), st.sampled_from([None, "white", "black"])
)


@given(latent_inputs, latent_inputs, st.none() | st.text(max_size=2), st.none() | st.text(max_size=2))
def test_keys_are_equal_only_for_equal_inputs(first, second, caption, other_caption):
    assert (latent_key(*first) == latent_key(*second)) == (first == second)
    assert (TEXT.key(caption) == TEXT.key(other_caption)) == (caption == other_caption)
