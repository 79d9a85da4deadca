"""The summary of what a run will train on."""

import logging
import re

import pytest

from tests.processes import run_ranks, steadytune
from tests.projects import encoded, photo, write_files, write_tar
from trainer.cache import planning
from trainer.cache.data_checks import checked_plan
from trainer.cache.summary import summarise
from trainer.data.sources import LeftOut
from trainer.families import open_family

PNG = [encoded(photo(number)) for number in range(30)]
TWO = {"a.png": PNG[0], "b.png": PNG[1]}


def summary_of(project, files, *settings):
    write_files(project.empty_photos(), files)
    config = project.config(*settings)
    return summarise(checked_plan(config, open_family(config)))


def captioned(*captions):
    return {f"{n}.{kind}": what for n, text in enumerate(captions) for kind, what in (("png", PNG[n]), ("txt", text))}


@pytest.mark.parametrize("key", ["trigger", "prefix", "suffix"])
def test_a_trigger_prefix_or_suffix_does_not_hide_a_missing_caption(project, key):
    (some,) = summary_of(project, TWO | {"a.txt": "a dog"}, f"captions.{key}=sks").warnings
    assert some.startswith(f'No caption for 1 image, trained with only "sks": {project.photos}/b.png.')
    (every,) = summary_of(project, TWO, f"captions.{key}=sks").warnings
    assert every.startswith("No caption for 2 images")
    assert not summary_of(project, TWO, f"captions.{key}=sks", "data.sources.0.caption=''").warnings


@pytest.mark.parametrize("setting", ["captions.trigger=sks", "data.sources.0.caption=a dog"])
@pytest.mark.parametrize("name", ["a.cap", "captions/a.rtf", "all captions.txt", "labels.xlsx"])
def test_files_that_look_like_unread_captions_are_named(project, name, setting):
    files = TWO | {name: "a dog", "README.md": "dogs", "a.npz": "x"}
    assert f"1 file that may hold captions and gave none: {name}." in summary_of(project, files, setting).warnings[0]


def test_a_shards_unread_members_are_named_and_notes_beside_captioned_images_are_not(project):
    shard = write_tar(project.folder / "bare.tar", [("a.png", PNG[2]), ("a.cap", "a dog")])
    files = TWO | {"a.txt": "a dog", "notes.txt": "b is blurry"}
    settings = ("data.sources.0.caption=a dog", f"data.sources.1={{path: {shard}, caption: a dog}}")
    (warning,) = summary_of(project, files, *settings).warnings
    assert warning.startswith(str(shard)) and "gave none: a.cap." in warning


def test_class_images_have_the_subjects_share(project):
    write_files(project.folder / "class", {f"{n}.png": PNG[n] for n in range(6, 30)})
    others = f"data.sources.1={{path: {project.folder / 'class'}, regularisation: true, caption: a dog}}"
    summary = summary_of(project, captioned("sks dog"), others)
    assert ([row.share for row in summary.sources], summary.warnings) == ([0.5, 0.5], [])


def test_each_kohya_folder_has_its_share_and_its_kinds_of_caption(project):
    files = {"3_dog/a.png": PNG[0], "3_dog/a.txt": "own", "3_dog/b.png": PNG[1], "2_cat/a.png": PNG[2]}
    summary = summary_of(project, files, "data.extra_resolutions=[24]", "captions.trigger=sks")
    rows = {row.path.rpartition("/")[2]: (row.images, row.share, row.captions, row.example) for row in summary.sources}
    assert rows == {"3_dog": (2, 0.75, "1 own, 1 shared", "sks, own"), "2_cat": (1, 0.25, "1 shared", "sks, cat")}
    assert summary.samples == 16


@pytest.mark.parametrize(
    ("files", "setting", "words"),
    [
        (captioned("0", "1", "2 dogs"), "seed=0", "only a number, a file name or the like for 2 images"),
        (captioned("IMG_1.JPG", "犬"), "seed=0", "only a number, a file name or the like for 1 image"),
        (captioned("red fox snow"), "captions.tag_dropout=0.3", "No caption has a comma"),
        (captioned("a", "b") | {"1.png": PNG[0]}, "seed=0", "Found 2 images with an exact copy"),
        (captioned("a") | {"0.png": encoded(photo(0, (16, 16)))}, "seed=0", "Enlarged 1 image"),
        (captioned("a") | {"0.png": encoded(photo(0, (128, 64)))}, "data.max_aspect_ratio=1", "crop cuts off over 40%"),
        (captioned("a", "b") | {"1.png": b""}, "seed=0", "1.png: the file is empty"),
    ],
)
def test_what_an_expert_would_notice_is_warned_of_once(project, files, setting, words):
    (warning,) = summary_of(project, files, setting).warnings
    assert words in warning


def test_what_the_listing_leaves_out_is_told(project, monkeypatch):
    def list_source(config, index, find, real=planning.list_source):
        listing = real(config, index, find)
        listing.left_out.append(LeftOut(index, "mask", ("a.png", "b.png"), "Set `mask`."))
        return listing

    monkeypatch.setattr(planning, "list_source", list_source)
    assert summary_of(project, captioned("a")).left_out == ["Left out 2 masks: a.png, b.png. Set `mask`."]


def test_the_summary_comes_before_any_encoding_and_later_failures_after_it(project, seams, caplog):
    caplog.set_level(logging.INFO)
    write_files(project.photos, {"cut.jpg": encoded(photo(0, (200, 200)), "JPEG")[:-900], "empty.png": b""})
    before = []
    seams.on_phase("encoding images", lambda: before.append(caplog.text))
    project.preprocess("data.max_skipped=0.5")
    assert re.search(r"Training data: 12 images.*\n.*\n.*photos +12 +1 +100% +11 own, 1 missing +\"a cat\"", before[0])
    assert "empty.png" in before[0] and "damaged" not in before[0]
    assert [caplog.text.count(words) for words in ("Training data", "empty.png", "cut.jpg: the image is")] == [1, 1, 1]


@pytest.mark.exhaustive
def test_plan_prints_the_summary_and_gives_it_as_json(project):
    job = steadytune("plan", "--config", project.file, "--json")
    assert job.log.count("Training data: 11 images") == 1
    assert [(row["images"], row["captioned"]) for row in job.result["summary"]["sources"]] == [(11, 11)]


@pytest.mark.exhaustive
def test_two_ranks_print_one_summary(project):
    (project.photos / "01.txt").unlink()
    log = run_ranks(project.set("train.steps=1").file, ranks=2).log
    assert (log.count("Training data: 11 images"), log.count("No caption for 1 image")) == (1, 1)
