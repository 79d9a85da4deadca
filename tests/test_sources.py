"""Every kind of source gives the data set that the plain folder does."""

import json
import logging
import os
import pickle
import re
import unicodedata

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.processes import run_ranks
from tests.projects import encoded, pairs, photo, sets, tar_members, write_files, write_tar
from tests.tables import dataset_of
from trainer import UsageError, load_config
from trainer.cache.reader import CacheReader
from trainer.config import dump_config

PNG = [encoded(photo(seed)) for seed in range(12)]


def source(path, **keys):
    return f"data.sources=[{json.dumps({'path': str(path), **keys})}]"


def refusal(project, *overrides):
    with pytest.raises(UsageError) as error:
        project.preprocess(*overrides)
    return str(error.value)


def test_every_kind_of_source_gives_the_same_data_set_and_costs_no_encode(project):
    expected, photos, at = project.identity(), pairs(project.photos), project.folder
    write_tar(at / "tars/a-08.tar", tar_members(photos[:1]))
    write_tar(at / "tars/a-09.tar", tar_members(photos[1:9])[::-1])
    as_json = [(f"{n}.json", json.dumps({"Caption": text, "width": 3})) for n, (_, text) in enumerate(photos[9:])]
    write_tar(
        at / "tars/a-10.tar", as_json + [(f"./{n}{f.suffix}", f.read_bytes()) for n, (f, _) in enumerate(photos[9:])]
    )
    dataset_of(photos[:1]).remove_columns("image").to_parquet(at / "tars/a-08.parquet")
    write_tar(at / "joined.tar.gz", tar_members(photos[:5]) + tar_members(photos[5:]))

    dataset_of(photos, "picture", "words").to_parquet(at / "named.parquet", batch_size=3)
    dataset_of(photos, embed=False).to_parquet(at / "paths.parquet")
    for name, rows in {"train-0": photos[:4], "train-1": photos[4:], "test-0": photos[:2]}.items():
        dataset_of(rows).to_parquet(at / f"tables/data/{name}.parquet")
    datasets.DatasetDict(train=dataset_of(photos[:2]), extra=dataset_of(photos)).save_to_disk(at / "saved")
    datasets.load_from_disk(at / "saved")["extra"].map(lambda row: {"text": "left by map"})
    assert list(at.glob("saved/extra/cache-*.arrow"))

    for override in (
        source(at / "tars"),
        source(at / "tars/*.tar"),
        source(at / "tars/a-{08..10}.tar"),
        source(at / "joined.tar.gz"),
        source(at / "named.parquet", image_column="picture", caption_column="words"),
        source(at / "paths.parquet"),
        source(at / "tables"),
        source(at / "tables/**/train-*.parquet"),
        source(at / "saved", split="extra"),
        source(at / "saved/extra"),
        source(f"file://{at}/phot*"),
    ):
        result = project.preprocess(override)
        assert (result.images_encoded, result.captions_encoded, result.skipped) == (0, 0, []), override
        assert project.manifest().marker.dataset == expected, override


@pytest.mark.parametrize("kind", ["tar", "parquet", "arrow"])
def test_ranks_share_a_single_file_and_store_each_image_under_its_own_key(project, kind):
    project.preprocess()
    expected, photos, file = project.samples(), pairs(project.photos), project.folder / f"all.{kind}"
    if kind == "tar":
        write_tar(file, tar_members(photos))
    elif kind == "parquet":
        dataset_of(photos).to_parquet(file, batch_size=4)
    else:
        dataset_of(photos).save_to_disk(file)
    own = (source(file), f"cache.path={project.folder / 'own'}")
    assert run_ranks(project.file, "--phase", "preprocess", "--json", *sets(*own), ranks=2).result["samples"] == 11
    assert len(list(project.folder.glob("own/shards/*/*"))) == 4
    for (_, ours), (_, theirs) in zip(project.samples(*own).values(), expected.values(), strict=True):
        assert ours.inputs["latent"]["mean"].allclose(theirs.inputs["latent"]["mean"], atol=1e-5)


def test_sources_mix_with_repeats_and_kohya_folders(project, caplog):
    caplog.set_level(logging.INFO)
    names = ["10_sks dog/a.png", "10_sks dog/b.png", "2_cat/a.png", "2024_holiday/a.png", "01_first/a.png"]
    write_files(project.empty_photos(), dict(zip(names, PNG, strict=False)) | {"10_sks dog/b.caption": "own"})
    tar = write_tar(project.folder / "more.tar", [("x.png", PNG[9])])
    both = f"data.sources=[{{path: {project.photos}, repeats: 2}}, {{path: {tar}, repeats: 3, caption: tarred}}]"

    def repeats(override):
        captions = project.captions(override)
        return {
            name: (captions[name], int(n))
            for name, n in zip(captions, CacheReader(project.manifest()).repeats, strict=True)
        }

    assert repeats(both) == {
        "10_sks dog/a.png": ("sks dog", 20),
        "10_sks dog/b.png": ("own", 20),
        "2_cat/a.png": ("cat", 4),
        "2024_holiday/a.png": ("", 2),
        "01_first/a.png": ("", 2),
        "more.tar/x.png": ("tarred", 3),
    }
    assert "Taking repeats from the names 10_sks dog, 2_cat" in caplog.text
    assert "No caption for 2 images" in caplog.text
    assert repeats(source(project.photos / "2_cat")) == {"2_cat/a.png": ("cat", 2)}
    (project.folder / "saved.yaml").write_text(dump_config(project.config(source(project.photos / "2_cat"))))
    assert "repeats" not in load_config(project.folder / "saved.yaml").data.sources[0].model_fields_set
    assert {n for _, n in repeats(source(project.photos, folder_repeats=False)).values()} == {1}


def test_names_and_caption_files_as_people_have_them(project):
    decomposed = unicodedata.normalize("NFD", "été")
    files = {
        "a.v1.png": PNG[0], "a.v1.txt": "one".encode("utf-8-sig"),
        "a.v2.png": PNG[1], "a.v2.txt": "two\r\n".encode("utf-16"),
        "my photo.PNG": PNG[2], "my photo.TXT": "  caf\xe9 \r\n noir ".encode("utf-16"),
        f"{decomposed}.png": PNG[3], "été.txt": decomposed,
        "sub/a.v1.png": PNG[4], "sub/a.v1.caption": "in a folder",
        "b.png": PNG[5], "b.webp": encoded(photo(6), "WEBP"), "b.txt": "shared", "b.webp.txt": "its own",
        "C.png": PNG[8], "c.png": PNG[9], "c.txt": " ", "c.caption": "not the blank one, and not for C",
        ".hidden.png": PNG[7], ".git/x.png": PNG[7], "__MACOSX/b.png": b"junk", "._b.png": b"junk", "Thumbs.db": b"",
    }  # fmt: skip
    expected = {
        "a.v1.png": "one",
        "a.v2.png": "two",
        "my photo.PNG": "café noir",
        f"{decomposed}.png": "été",
        "sub/a.v1.png": "in a folder",
        "b.png": "shared",
        "b.webp": "its own",
        "C.png": "",
        "c.png": "not the blank one, and not for C",
    }
    write_files(project.empty_photos(), files)
    assert project.captions() == expected
    assert project.preprocess().skipped == []
    tar = write_tar(project.folder / "all.tar", files.items())
    assert project.captions(source(tar)) == {f"all.tar/{name}": caption for name, caption in expected.items()}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_metadata_files_give_captions_and_an_edit_costs_one_encode(project, kind):
    def write(rows):
        file = project.photos / f"train/metadata.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist([{"file_name": name, "text": text} for name, text in rows]), file)
        elif kind == "csv":
            file.write_text("File Name;Caption\n" + "".join(f"{name};{text}\n" for name, text in rows))
        else:
            file.write_text("".join(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in rows))

    files = {"train/my_test_1.png": PNG[0], "train/sub/b.png": PNG[1], "train/c.png": PNG[2], "train/c.txt": "sidecar"}
    write_files(project.empty_photos(), files)
    write([("./my_test_1.png", "first, of all"), ("sub\\b.png", "second"), ("gone.png", "third")])
    expected = {"train/my_test_1.png": "first, of all", "train/sub/b.png": "second", "train/c.png": "sidecar"}
    assert project.captions() == expected
    (skipped,) = project.preprocess().skipped
    assert skipped.source.endswith("train/gone.png")
    assert f"metadata.{kind} names it" in skipped.reason

    assert project.captions(source(project.photos / "**/b.png")) == {"train/sub/b.png": "second"}
    assert project.captions(source(project.photos, split="sub")) == {"train/sub/b.png": "second"}
    assert project.preprocess(source(project.photos, split="sub")).skipped == []

    write([("my_test_1.png", "edited"), (str(project.photos / "train/sub/b.png"), "second")])
    assert project.encodes() == (0, 1)
    assert "no column `alt`" in refusal(project, "data.sources.0.caption_column=alt")
    write([("elsewhere/a.png", "x")])
    assert "names no image that exists" in refusal(project)


class Bomb:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (self.file,)


def test_a_shard_is_never_unpickled_and_a_path_never_runs(project):
    sign = str(project.folder / "ran")
    members = [
        ("0.pkl", pickle.dumps(Bomb(sign))),
        ("0.pth", pickle.dumps(Bomb(sign))),
        ("0.png", PNG[0]),
        ("0.txt", "x"),
    ]
    assert project.captions(source(write_tar(project.folder / "a.tar", members))) == {"a.tar/0.png": "x"}
    assert "does not exist" in refusal(project, source(f"pipe:mkdir {sign}"))
    assert not (project.folder / "ran").exists()


def test_damaged_shards_and_tables_are_listed_and_what_can_be_read_is_kept(project, seams):
    seams.set_internal("tar image bytes", 100_000)
    at = project.folder / "data"
    good = write_tar(at / "good.tar", tar_members(pairs(project.photos))).read_bytes()
    second_image = good.index(b"001.")
    write_files(
        at, {"between.tar": good[:second_image], "inside.tar": good[: second_image + 600], "not.tar": b"<html>"}
    )
    write_files(at, {"header.tar": good[:second_image] + b"\xff" * 512 + good[second_image + 512 :]})
    write_tar(at / "huge.tar.gz", [("0.png", bytes(200_000))])
    write_tar(at / "json.tar", [("0.png", PNG[0]), ("0.json", "{broken"), ("1.png", b"junk")])
    write_tar(at / "twice.tar", [("0.png", PNG[0]), ("0.txt", "whose?"), ("0.png", PNG[1])])
    result = project.set("data.max_skipped=1").preprocess(source(at))
    reasons = {item.source.removeprefix(f"{at}/"): item.reason for item in result.skipped}
    assert result.samples == 14
    for name in ("between.tar", "inside.tar", "header.tar"):
        assert "damaged or cut short after 000." in reasons.pop(name)
    assert "at its start" in reasons.pop("not.tar")
    assert "over the limit" in reasons.pop("huge.tar.gz/0.png")
    assert "caption cannot be used: 0.json" in reasons.pop("json.tar/0.png")
    assert "has 0.txt 1 time for 2 images" in reasons.pop("twice.tar/0.png") and reasons.pop("twice.tar/#2/0.png")
    assert reasons == {"json.tar/1.png": "it is not an image in a supported format"}

    rows = [{"image": PNG[0], "text": "x"}, {"image": None, "text": "y"}, {"image": PNG[1], "text": None}]
    pq.write_table(pa.Table.from_pylist(rows), at / "rows.parquet")
    (at / "cut.parquet").write_bytes((at / "rows.parquet").read_bytes()[:-20])
    result = project.preprocess(source(at / "*.parquet"))
    assert [item.source.removeprefix(f"{at}/") for item in result.skipped] == ["cut.parquet", "rows.parquet/row-1"]
    assert result.samples == 2


def test_a_table_of_paths_notices_an_edited_image(project):
    (project.photos / "02.jpg").write_bytes(encoded(photo(0, (200, 200)), "JPEG")[:-900])
    dataset_of(pairs(project.photos), embed=False).to_parquet(project.folder / "paths.parquet")
    project.preprocess(source(project.folder / "paths.parquet"))
    (project.photos / "01.png").write_bytes(PNG[11])
    assert project.encodes(source(project.folder / "paths.parquet")) == (1, 0)


def test_broken_images_are_listed_and_too_many_stop_the_run(project, caplog):
    cut = encoded(photo(0, (200, 200)), "JPEG")[:-900]
    files = {"cut.jpg": cut, "empty.png": b"", "page.jpg": b"<html>", "long.png": PNG[0], "long.txt": "x" * 300_000}
    write_files(project.photos, files | {"wordy.png": PNG[1], "wordy.txt": "word " * 100})
    (project.photos / "dangling.png").symlink_to("nowhere.png")
    assert "4 of 17 images" in refusal(project, "seed=0")
    result = project.preprocess("data.max_skipped=0.5")
    assert result.samples == 12
    expected = ["damaged", "cannot be read", "file is empty", "over the limit of 256 KiB", "web page"]
    for item, words in zip(result.skipped, expected, strict=True):
        assert words in item.reason
        assert item.source in caplog.text
    assert "only the start of 1 over-long caption" in caplog.text
    assert re.match(r"5 of 17 images cannot be used.*cut\.jpg", refusal(project, "data.max_skipped=0.25"), re.DOTALL)


def test_a_source_that_cannot_work_says_what_was_found(project):
    at = project.folder
    write_files(at / "bare", {"a.png": PNG[0], "a.cap": "x"})
    write_tar(at / "bare.tar", [("a.png", PNG[0]), ("a.cls", "3")])
    (at / "cut.tar").write_bytes((at / "bare.tar").read_bytes().rstrip(b"\0")[:-1])
    write_files(at / "zipped", {"photos.zip": b"PK"})
    dataset_of(pairs(project.photos), text="words").to_parquet(at / "train.parquet")
    for override, words in {
        source(at / "bare"): r"No image has a caption. Found .*a.png, and beside them a.cap",
        source(at / "bare.tar"): r"No image has a caption. Found .*bare.tar/a.png, and beside them a.cls",
        source(at / "cut.tar"): r"cut.tar: the shard is damaged or cut short after a.png",
        source(at / "zipped"): r"no images, tar shards or tables in .*zipped. It holds .*photos.zip \(it is damaged",
        source(at / "train.parquet"): r"no column `text`, only `image`, `words`.*`caption_column`",
        source(at / "*.parquet", split="test"): r"no split `test`. Its files are train.parquet",
        source(at / "{bare,lost}.tar"): r"is missing 1 name of \{bare,lost\}.tar: lost.tar",
        source(at / "*.tgz"): r"nothing matches \*.tgz",
        source(at / "{0..9999999999}.tar"): r"more than the limit of 1,000,000 names",
    }.items():
        assert re.search(words, refusal(project, override)), override


def test_a_run_inside_its_source_does_not_train_on_its_own_files(project):
    inside = f"output_dir={project.photos / 'run'}", "cache.path="
    write_files(project.photos, {"run/samples/0.png": PNG[0]})
    assert [project.preprocess(*inside).samples for _ in range(2)] == [11, 11]
