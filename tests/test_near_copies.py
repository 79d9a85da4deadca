"""Near-copies stay on one side of the validation split."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.processes import run_ranks
from tests.projects import encoded, metrics, photo, resumed_copy, write_files
from trainer.cache import crops
from trainer.cache.manifest import THUMBNAIL_SCHEMA
from trainer.cache.reader import CacheReader
from trainer.commands.plan import forecast
from trainer.config.schema import ValidationConfig
from trainer.data.buckets import Buckets
from trainer.data.images import measure, render
from trainer.data.validation_split import THUMBNAIL_BYTES, NearCopies, hold_out, thumbnail_of
from trainer.training.data_set import choose_held_out

SPLIT = "validation={split: 0.35, levels: 1}"


def copies_of(picture):
    half = picture.resize((picture.width // 2, picture.height // 2))
    return {
        ".png": encoded(picture),
        "-web.jpg": encoded(picture, "JPEG", quality=40),
        "-small.webp": encoded(half, "WEBP"),
        "-mirrored.png": encoded(ImageOps.mirror(picture)),
    }


def sketch(seed):
    picture, points = Image.new("RGB", (192, 128), "white"), np.random.default_rng(seed).integers(128, size=12)
    ImageDraw.Draw(picture).line(points.tolist(), "black", 2)
    return picture


@pytest.fixture
def resaved(project):
    files = {f"{n}{end}": data for n in range(6) for end, data in copies_of(photo(n, (96, 96))).items()}
    write_files(project.empty_photos(), files)
    project.file.write_text(project.file.read_text() + "captions: {trigger: sks}\n")
    return project


def held_out(project, *settings):
    """The names of the files that a run on the newest manifest holds out."""
    manifest = project.manifest(*settings)
    samples = choose_held_out(project.config(*settings), CacheReader(manifest)).samples
    return sorted({name.rpartition("/")[2] for name in manifest.table("texts")["source"].take(samples).to_pylist()})


def forget_thumbnails(project):
    for folder in ("index", "manifests", "names", "claims"):
        shutil.rmtree(project.cache / folder, ignore_errors=True)


def origins(thumbnails):
    names = [f"{number:06}" for number in range(len(thumbnails))]
    columns = {"source": names, "regularisation": [False] * len(names), "digest": names}
    return pa.table(columns | {"thumbnail": pa.array(thumbnails, THUMBNAIL_SCHEMA.field("thumbnail").type)})


@pytest.mark.parametrize("draw", [sketch, lambda seed: photo(seed, (192, 128))])
def test_resaved_resized_and_mirrored_copies_are_found_and_nothing_else(draw):
    files = [data for seed in range(12) for data in copies_of(draw(seed)).values()]
    pictures = (render(data, Buckets(64, 8, 4).fit(*measure(data)[:2]), "white") for data in files)
    copies = NearCopies(b"".join(map(thumbnail_of, pictures)))
    assert [copies.group_of(n, 99) for n in range(48)] == [set(range(n // 4 * 4, n // 4 * 4 + 4)) for n in range(48)]


@pytest.mark.parametrize("seed", range(20))
def test_no_group_is_parted(seed):
    chance = random.Random(seed)
    pictures = [chance.randbytes(THUMBNAIL_BYTES) for _ in range(chance.randint(2, 12))]
    thumbnails = [picture for picture in pictures for _ in range(chance.randint(1, 5))]
    chance.shuffle(thumbnails)
    table, config = origins(thumbnails), ValidationConfig(split=chance.uniform(0.01, 0.5))
    held = hold_out(table, config)
    assert held and {thumbnails[n] for n in held}.isdisjoint(t for n, t in enumerate(thumbnails) if n not in held)
    assert len(held) <= max(2 * np.ceil(len(table) * config.split), 5)


def test_frames_of_a_video_stay_in_training_or_are_split_with_a_warning(caplog):
    fading = [bytes([level]) * THUMBNAIL_BYTES for level in range(200)]  # each is a near-copy only of its neighbours
    other = random.Random(0).randbytes(THUMBNAIL_BYTES)
    assert (hold_out(origins([*fading, other]), ValidationConfig(split=0.1)), caplog.text) == ([200], "")
    assert len(hold_out(origins(fading[:5]), ValidationConfig(split=0.2))) == 1
    assert "near-copies lie on both sides" in caplog.text


def test_plan_and_the_run_hold_out_the_same_whole_groups_wherever_the_files_lie(resaved):
    write_files(resaved.photos, {"cut.jpg": encoded(photo(50, (200, 200)), "JPEG")[:-900]})
    settings = (SPLIT, "data.extra_resolutions=[24]")
    planned = forecast(resaved.config(*settings, f"cache.path={resaved.folder / 'other'}"), 1)
    moved = f"data.sources.0.path={resaved.photos.rename(resaved.folder / 'moved')}"
    resaved.preprocess(*settings, moved)
    held = held_out(resaved, *settings)
    assert (len(held), len({name[0] for name in held})) == (12, 3)
    assert [name.rpartition("/")[2] for name in planned.held_out_images] == held
    assert (planned.held_out, [item.source[-7:] for item in planned.skipped]) == (24, ["cut.jpg"])


def test_each_image_is_decoded_once_and_again_only_if_a_split_lacks_its_thumbnail(resaved, monkeypatch, caplog):
    decoded = []
    monkeypatch.setattr(crops, "render", lambda *given: decoded.append(1) or render(*given))
    first = resaved.preprocess()
    held = held_out(resaved, SPLIT)
    assert (resaved.preprocess(SPLIT).manifest, len(decoded), len(held)) == (first.manifest, 24, 12)

    shutil.rmtree(resaved.cache / "index")
    assert (resaved.preprocess(SPLIT).manifest, len(decoded)) == (first.manifest, 24)
    forget_thumbnails(resaved)
    resaved.preprocess()
    held_out(resaved, SPLIT)
    assert len(decoded) == 24 and "the validation split may part near-copies" in caplog.text
    again = resaved.preprocess(SPLIT)
    assert (again.manifest, again.images_encoded, len(decoded)) == (first.manifest, 0, 48)


def test_plan_needs_no_vae_to_name_the_held_out_images(project):
    model, setting = project.own_model()
    next(model.glob("vae/*.safetensors")).unlink()
    planned = forecast(project.config(SPLIT, setting), 1)
    project.preprocess(SPLIT)
    names = [name.rpartition("/")[2] for name in planned.held_out_images]
    assert (planned.held_out, sorted(names)) == (4, held_out(project, SPLIT))


def test_a_new_run_keeps_its_split_when_it_resumes(resaved):
    settings = (SPLIT, "train.steps=2", "checkpoint.every=1", "train.global_batch_size=2")
    copy = resumed_copy(resaved.train(*settings), 1)
    resaved.train(*settings, into=copy.name, preprocess=False)
    assert len({line["test"] for line in metrics(copy, "validation.jsonl")}) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_encoded", [False, True])
def test_two_ranks_hold_out_what_one_does(resaved, is_encoded):
    planned = forecast(resaved.config(SPLIT, f"cache.path={resaved.folder / 'other'}"), 1)
    if is_encoded:
        resaved.preprocess()
        forget_thumbnails(resaved)
    resaved.file.write_text(resaved.set("train.steps=1").file.read_text() + SPLIT.replace("=", ": "))
    assert "Holding 12 samples out" in run_ranks(resaved.file, ranks=2).log
    assert held_out(resaved) == [name.rpartition("/")[2] for name in planned.held_out_images]
