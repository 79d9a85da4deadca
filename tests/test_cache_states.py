"""A cache that is read-only, out of date, or has one flipped bit."""

import functools
import logging
import os
import shutil
import time

import pytest

import trainer
from tests.disks import read_only, with_mode
from tests.processes import ForkedJob, run_ranks
from tests.projects import assert_identical_runs, assert_same_training, flip_byte, photo
from tests.test_released import RELEASED
from trainer import RunError, UsageError
from trainer.cache.index import FileIndex, Record
from trainer.cache.layout import Cache
from trainer.cache.maintenance import prune_cache
from trainer.cache.manifest import DamagedManifest, newest_manifest, read_claim
from trainer.storage import LocalLocation


def each_flip(file, every=1):
    """Leaves the file with one flipped bit at a time."""
    intact = file.read_bytes()
    for bit in range(0, 8 * len(intact), every):
        file.write_bytes((int.from_bytes(intact) ^ 1 << bit).to_bytes(len(intact)))
        yield
    file.write_bytes(intact)


@pytest.fixture
def project(project):
    """What these tests prove does not depend on the length of a run."""
    return project.set("train.steps=2", "train.global_batch_size=4")


def unwritable(cache):
    return with_mode(0o555, cache, *cache.rglob("*"))


@pytest.mark.exhaustive
def test_a_whole_run_on_a_read_only_mount(project):
    project.preprocess("output_dir=elsewhere")
    with ForkedJob(["run", "--config", project.file], prepare=read_only(project.cache)) as job:
        assert "The cache is complete, and is used as it is" in job.finish().log
    assert_identical_runs(project.output, project.train(into="writable"), 2)


def test_a_read_only_copy_of_a_cache_serves_copied_sources_until_they_change(project):
    project.preprocess()
    for folder in (project.cache, project.photos):  # new stamps for every file
        shutil.copytree(folder.rename(folder.with_suffix(".old")), folder)
    with unwritable(project.cache):
        assert trainer.train(project.config("train.steps=1")).step == 1
        (project.photos / "01.png").unlink()
        with pytest.raises(RunError, match=r"Cannot write .*manifests.*: permission is denied"):
            project.preprocess()
        (project.photos / "02.txt").write_text("a new caption")
        with pytest.raises(RunError, match=r"Cannot write .*shards.*: permission is denied"):
            project.preprocess()


def test_a_released_cache_serves_a_whole_run_when_it_is_read_only(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / "format-1", tmp_path / "released"))
    with unwritable(folder / "cache"):
        assert trainer.train(trainer.load_config("run.yaml", ["train.steps=5"])).resumed_from == 4


def test_an_empty_cache_that_cannot_be_written_is_refused_before_any_model_is_read(project, phases):
    project.cache.mkdir()
    with unwritable(project.cache), pytest.raises(RunError, match="Cannot write"):
        project.preprocess()
    assert not [phase for phase in phases if phase.startswith(("hashing", "loading"))]


def test_training_alone_says_when_the_cache_was_built_and_begins_no_run_on_a_stale_one(project, seams, caplog):
    def said(*settings, into):
        caplog.clear()
        project.train("train.steps=1", *settings, into=into, preprocess=False)
        (message,) = (message for message in caplog.messages if "was built" in message)
        assert "on 2024-03-05 at 12:30" in message
        return message

    caplog.set_level(logging.INFO)
    project.preprocess()
    (marker,) = project.cache.glob("manifests/*/manifest.json")
    os.utime(marker, (0, time.mktime((2024, 3, 5, 12, 30, 0, 0, 0, -1))))
    (project.photos / "01.png").touch()
    assert "matches the sources" in said(into="fresh")

    (project.photos / "01.txt").write_text("berries")  # another image's caption, so the cache has its embedding
    photo(99).save(project.photos / "02.jpg")
    photo(98).save(project.photos / "new.jpg")
    (project.photos / "04.jpg").unlink()
    changes = r"1 image was added \(\S*new.jpg\); 2 images were edited \(\S*01.png.*02.jpg\); 1 image was removed"
    with pytest.raises(UsageError, match=f"{changes}.*Run --phase preprocess"):
        project.train(preprocess=False)
    assert not (project.output / "checkpoints").exists()
    said("data.sources=[]", into="as-it-is")

    opened = []
    seams.set_internal("compared files", 15)
    seams.on_open(lambda file, _: opened.append(file))
    photo(97).save(project.photos / "05.png")
    opened.clear()
    assert "--phase preprocess brings it up to date" in said(into="too-many")
    assert not [file for file in opened if file.is_relative_to(project.photos)]


def test_any_flipped_bit_in_a_name_or_a_claim_is_damage(project):
    project.preprocess()
    cache = Cache.of(project.config())
    for _ in each_flip(project.cache / "names/default.json"):
        with pytest.raises(DamagedManifest, match=r"default\.json is damaged"):
            newest_manifest(cache, "default")
    (claim,) = project.cache.glob("claims/*")
    for _ in each_flip(claim):
        with pytest.raises(DamagedManifest, match=r"preprocess\.json is damaged"):
            read_claim(LocalLocation(claim))


def test_a_released_name_with_a_flipped_bit_in_its_id_prunes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / "format-1", tmp_path / "released"))
    shutil.rmtree(folder / "cache/claims")
    flip_byte(folder / "cache/names/default.json", -4)
    with pytest.raises(UsageError, match="which is missing"):
        prune_cache(trainer.load_config("run.yaml"), forget=(), min_age_hours=0, dry_run=False)
    assert len(list(folder.glob("cache/shards/*/*"))) == 2


def test_a_flipped_bit_in_the_index_never_gives_other_records(tmp_path, caplog):
    cache = Cache(LocalLocation(tmp_path))
    records = [Record(f"{number}.png", "digest", 64, 32, True, "a cat") for number in range(3)]
    known = [("shard.tar", "stamp", records)]
    (index := FileIndex.of_images(cache)).remember(*known[0])
    index.save()
    (file,) = tmp_path.glob("index/*/*")
    assert list(FileIndex.of_images(cache).read()) == known
    for _ in each_flip(file, every=61):
        caplog.clear()
        found = list(FileIndex.of_images(cache).read())
        assert not found and f"{file} is damaged" in caplog.text


@pytest.mark.parametrize("pattern", ["names/*", "claims/*", "index/models*/*", "manifests/*/keys.*"])
def test_preprocessing_says_that_it_has_mended_a_flipped_bit(project, pattern, caplog):
    first = project.preprocess()
    flip_byte(min(project.cache.glob(pattern)), -12)
    caplog.clear()
    again = project.preprocess()
    assert "is damaged" in caplog.text
    assert (again.images_encoded, again.captions_encoded, again.manifest) == (0, 0, first.manifest)
    caplog.clear()
    project.preprocess()
    assert "is damaged" not in caplog.text


def test_a_flipped_bit_in_the_mirrors_count_is_mended(project, seams, caplog):
    counter = project.folder / "mirror/steadytune-mirror/.bytes"
    seams.on_phase("loading unet", functools.cache(lambda: flip_byte(counter, 0)))
    project.train(f"cache.mirror={counter.parents[1]}", "train.steps=2")
    assert "counted again" in caplog.text
    assert int(counter.read_bytes().split()[0]) == sum(file.stat().st_size for file in counter.parent.glob("*/*")) > 0


@pytest.mark.exhaustive
def test_two_ranks_make_a_whole_run_on_a_read_only_mount(project):
    project.set("checkpoint.every=1").preprocess("output_dir=elsewhere")
    assert "is used as it is" in run_ranks(project.file, ranks=2, prepare=read_only(project.cache)).log
    assert_same_training(project.output, project.train(into="writable"), 2)
