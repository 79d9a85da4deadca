"""Data sets that other tools have worked in: what is trained on, and what is left out and said."""

import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.disks import with_mode
from tests.listings import PNG, Folder
from tests.projects import write_tar
from trainer import UsageError
from trainer.data.sources import read_parts

PHOTOS = {"a.png": PNG, "a.txt": "a dog", "b.png": PNG, "b.txt": "a cat"}
CAPTIONS = {"a.png": "a dog", "b.png": "a cat"}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.mark.parametrize(
    ("what", "name", "beside"),
    [
        ("mask", "a-masklabel.png", "a-masklabel.txt"),
        ("mask", "a_mask.png", None),
        ("mask", "Masks/a.png", None),
        ("control image", "a-condlabel.png", None),
        ("control image", "_controls/a.depth.jpg", None),
        ("control image", "conditioning_images/7.png", None),
        ("control image", "control_1/b.jpg", None),
        ("control image", "b_canny.png", None),
        ("class image", "reg/1_dog/x.png", "reg/1_dog/x.txt"),
        ("class image", "class/x.png", None),
        ("class image", f"dogs/12-{'0a' * 20}.jpg", None),
        ("generated sample", "out/sample/last_e000001_00_20240101120000_42.png", "out/sample/prompt.txt"),
        ("generated sample", "output/mine/samples/1718000000000__000000250_0.jpg", None),
        ("generated sample", "workspace/run/samples/0 - a/2024-01-01_12-00-00-training-sample-30-1-0.jpg", None),
        ("generated sample", "out/validation_images/step_100_validation_0_512x512.png", None),
        ("generated sample", "out/image_0.png", "out/pytorch_lora_weights.safetensors"),
        ("generated sample", "old/samples/step-4/0001-a-photo-0.png", None),
        ("generated sample", "samples/anything.png", None),
        ("preview image", "look/images/000000.png", "look/samples.jsonl"),
        ("thumbnail", "@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg", None),
    ],
)
def test_a_leftover_is_named_and_trained_on_only_when_asked_for(folder, what, name, beside):
    folder.write(PHOTOS | {name: PNG, "a.npz": "x", "_latent_cache/a.safetensors": "x"} | {beside or "notes": "x"})
    assert folder.captions() == CAPTIONS
    assert folder.left_out == {what: [name]}
    assert "include_all=true" in folder.listing.left_out[0].advice
    assert folder.captions(include_all=True).keys() == {*CAPTIONS, name}
    assert not folder.left_out


@pytest.mark.parametrize(
    "names",
    [
        "masks/venetian.png hats/bowler.png",
        "masks/1.png masks/1.txt hats/1.png hats/1.txt",
        "man_mask.png woman.png",
        "samples/1.png samples/2.png",
        "samples/step-4/1.png",
        "samples/silk.png rolls/wool.png",
        "samples/silk.png samples/silk.txt samples/linen.png samples/linen.txt samples/new.png a.png a.txt",
        "reg/1.png",
        "image_1.png other.png",
        "train/1.png boat/1.png",
        "train_1.png test_1.png",
        "train station/1.png test tubes/1.png",
    ],
)
def test_photos_that_merely_have_such_names_are_kept(folder, names):
    folder.write({name: PNG if name.endswith("png") else "words" for name in names.split()})
    assert folder.captions().keys() == {name for name in names.split() if name.endswith("png")}
    assert not folder.left_out


def test_masks_that_a_captioner_has_described_are_kept_with_a_warning(folder, caplog):
    folder.write(PHOTOS | {"a_mask.png": PNG, "a_mask.txt": "a white shape"})
    assert "a_mask.png" in folder.captions()
    assert "named like the masks or control images of others: a_mask.png" in caplog.text


@pytest.mark.parametrize("mask", ["a-masklabel.png", "a_mask.png", "masks/a.png"])
def test_masks_beside_the_images_weight_the_loss_when_the_advice_is_followed(folder, mask, caplog):
    folder.write(PHOTOS | {mask: PNG})
    folder.captions()
    assert f"data.sources.0.mask={folder.path};" in folder.listing.left_out[0].advice
    assert folder.captions(mask=str(folder.path)) == CAPTIONS
    assert [image.mask and image.mask.container.path for image in folder.plan.images] == [mask, None]
    assert not folder.left_out and not folder.plan.skipped
    assert f"No mask for 1 image, trained whole: {folder.path}/b.png" in caplog.text


def test_a_mask_is_paired_by_its_base_name_only_where_that_is_unique(folder):
    folder.write(dict.fromkeys(["x/a.png", "x/b.png", "y/b.png", "m/a.mask.png", "m/a.depth.png", "m/b.png"], PNG))
    folder.captions(mask=str(folder.path / "m"))
    assert {image.container.path: image.mask.container.path for image in folder.plan.images} == {
        "x/a.png": "a.mask.png"
    }
    with pytest.raises(UsageError, match="nothing there is named like a mask"):
        folder.captions("x", mask=str(folder.path / "x"))


def test_kohyas_project_folder_gives_the_subject_with_its_repeats(folder):
    folder.write(dict.fromkeys(["img/20_sks dog/a.png", "reg/1_dog/a.png", "model/sample/last_e000001_00.png"], PNG))
    assert folder.captions() == {"img/20_sks dog/a.png": "sks dog"}
    assert folder.plan.images[0].repeats == 20
    assert folder.left_out.keys() == {"class image", "generated sample"}
    folder.captions(more=[{"path": str(folder.path / "reg"), "regularisation": True}])
    assert [image.caption for image in folder.plan.images] == ["sks dog", "dog"]
    assert folder.left_out.keys() == {"generated sample"}


@pytest.mark.parametrize("index", ["train.jsonl", "metadata.jsonl", "prompt.json"])
def test_images_in_a_rows_other_columns_are_not_trained_on(folder, index):
    rows = [{"text": f"circle {n}", "image": f"after/{n}.png", "guide": f"before/{n}.png"} for n in range(2)]
    folder.write({row[key]: PNG for row in rows for key in ("image", "guide")})
    folder.write({index: "\n".join(map(json.dumps, rows))})
    assert folder.captions() == {"after/0.png": "circle 0", "after/1.png": "circle 1"}
    assert folder.left_out == {"control image": ["before/0.png", "before/1.png"]}


def test_an_old_previews_index_is_no_metadata(folder):
    row = {"source": str(folder.path / "a.png"), "caption": "a dog", "image": "images/000000.png"}
    folder.write(PHOTOS | {"look/images/000000.png": PNG, "look/samples.jsonl": json.dumps(row)})
    assert folder.captions() == CAPTIONS


def test_a_listing_may_have_the_name_of_an_image(folder):
    folder.write({"train.png": PNG, "train.csv": "image,text\ntrain.png,a train"})
    assert folder.captions() == {"train.png": "a train"}


def test_a_shards_masks_are_left_out_also_when_the_index_knows_it(folder, caplog):
    write_tar(folder.path / "0.tar", [("1.jpg", PNG), ("1.mask.png", PNG), ("1.txt", "a dog")])
    folder.write({f"run/samples/step-1/{n}.png": PNG for n in range(3)})
    for _ in range(2):
        caplog.clear()
        assert folder.captions() == {"0.tar/1.jpg": "a dog"}
        assert "Left out 1 mask" in caplog.text
    assert len(folder.captions("0.tar", include_all=True)) == 2


@pytest.mark.parametrize(
    ("used", "held_out"),
    [
        ("train/1.png", "test/1.png validation/1.png"),
        ("a/Train/x/1.png b/1.png", "a/val/x/1.png"),
        ("train2017/1.png", "val2017/1.png"),
        ("cc-train-0.tar cc-train-1.tar", "cc-validation-0.tar"),
        ("data/train-00000-of-00001-ab.tar", "data/extra-00000-of-00001-cd.tar"),
        ("train_station.tar beach.tar test_shots.tar", ""),
        ("train/0.tar boat/0.tar", ""),
    ],
)
def test_train_is_the_default_where_the_splits_are_clear(folder, used, held_out):
    folder.write(dict.fromkeys(f"{used} {held_out}".split(), PNG))
    assert {container.path for container in folder.list().containers} == set(used.split())
    assert [name for names in folder.left_out.values() for name in names] == held_out.split()
    assert len(folder.list(include_all=True).containers) == len(f"{used} {held_out}".split())


def test_splits_in_metadata_files(folder):
    folder.write(
        {"x/train/a.png": PNG, "x/train/metadata.csv": "file_name,text\na.png,a dog"}
        | {"x/test/a.png": PNG, "x/test/metadata.csv": "file_name\na.png"}
        | {"y/a.png": PNG, "y/train.csv": "image,text\na.png,one", "y/b.png": PNG, "y/val.csv": "image,text\nb.png,two"}
    )
    assert folder.captions("x") == {"x/train/a.png": "a dog"}
    assert folder.captions("y") == {"y/a.png": "one"}
    assert folder.left_out == {"held-out image": ["y/b.png"]}
    assert folder.captions("y", split="val") == {"y/b.png": "two"}


def test_class_numbers_become_their_names(folder):
    label = {"names": ["tabby cat", "beagle"], "_type": "ClassLabel"}
    features = {"label": label, "all": {"feature": label, "_type": "List"}}
    table = pa.table({"image": [PNG] * 3, "label": [1, 0, -1], "all": [[0, 1], [1], []], "size": [1, 2, 3]})
    folder.path.mkdir()
    for name, names in (("two", features), ("one", {"label": label})):
        notes = {"huggingface": json.dumps({"info": {"features": names}})}
        pq.write_table(table.replace_schema_metadata(notes), folder.path / f"{name}.parquet")
    assert [*folder.captions("two.parquet", caption_column="label").values()] == ["beagle", "tabby cat", None]
    assert [*folder.captions("two.parquet", caption_column="all").values()] == ["tabby cat, beagle", "beagle", None]
    assert [*folder.captions("one.parquet").values()] == ["beagle", "tabby cat", None]
    with pytest.raises(UsageError, match=r"`size` of .* holds numbers"):
        folder.captions("one.parquet", caption_column="size")
    folder.write({"classes/beagle/1.png": PNG})
    assert folder.captions("classes", caption_column="label") == {"classes/beagle/1.png": "beagle"}


def write_zip(file, members):
    file.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_zip_is_read_like_the_folder_that_it_holds(folder):
    members = {"set/3_dog/é.png": PNG, "set/3_dog/é.txt": "own", "set/3_dog/é-masklabel.png": PNG, "set/b.png": PNG}
    members |= {"set/metadata.csv": "file_name,text\nb.png,listed", "__MACOSX/set/._b.png": "x", "set/empty/": ""}
    write_zip(file := folder.path / "photos.zip", members)
    for path in ("photos.zip", "", "*.zip"):
        assert folder.captions(path) == {"photos.zip/set/3_dog/é.png": "own", "photos.zip/set/b.png": "listed"}
        assert [image.repeats for image in folder.plan.images] == [3, 1]
        assert folder.left_out == {"mask": ["photos.zip/set/3_dog/é-masklabel.png"]}
    write_zip(file, members | {"set/3_dog/é.txt": "edited"})
    assert folder.captions()["photos.zip/set/3_dog/é.png"] == "edited"
    folder.write(PHOTOS)
    assert folder.captions() == CAPTIONS
    assert folder.left_out == {"zip archive": ["photos.zip"]}


def test_a_zip_gives_the_same_data_set_as_its_folder(project):
    write_zip(
        file := project.folder / "all.zip", {path.name: path.read_bytes() for path in project.photos.rglob("*.*")}
    )
    assert project.identity(f"data.sources.0.path={file}", f"cache.path={file}.cache") == project.identity()


def test_damage_anywhere_in_a_zip_gives_the_right_bytes_or_a_plain_error(folder):
    write_zip(file := folder.path / "a.zip", {"a.png": PNG})
    whole, outcomes = file.read_bytes(), set()
    for at in (*range(40), *range(40, len(whole), 50), *range(len(whole) - 75, len(whole))):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            (container,) = folder.list("a.zip").containers
            outcomes.add(next(read_parts(container, folder.config)).read())
        except (UsageError, ValueError):
            outcomes.add("refused")
    assert outcomes == {PNG, "refused"}


def test_link_loops_and_unreadable_folders_are_named_and_the_rest_is_used(folder):
    folder.write(PHOTOS | {"private/c.png": PNG, "../elsewhere/d.png": PNG})
    for link, target in {"self": "self", "here": ".", "up": ".."}.items():
        (folder.path / link).symlink_to(target)
    with with_mode(0, folder.path / "private"):
        assert folder.captions() == folder.captions("*") == CAPTIONS
    assert [(item.source, item.reason) for item in folder.plan.skipped] == [
        (f"{folder.path}/private", "it cannot be listed: permission is denied")
    ]
    assert folder.left_out == {"looping link": ["here", "self", "up"]}


def test_the_advice_on_rival_files_works_inside_a_zip(folder):
    write_zip(folder.path / "p.zip", {"a.png": PNG, "x.json": '{"a.png": "x"}', "y.json": '{"a.png": "y"}'})
    for source in ("", "p.zip"):
        with pytest.raises(UsageError, match="Choose one") as refusal:
            folder.captions(source)
        assert folder.captions(source, metadata=str(refusal.value).rpartition("=")[2]) == {"p.zip/a.png": "y"}


def test_shards_in_a_zip_are_refused_with_advice(folder, tmp_path):
    write_zip(folder.path / "p.zip", {"0.tar": write_tar(tmp_path / "0.tar", [("a.png", PNG)]).read_bytes()})
    with pytest.raises(UsageError, match=r"p\.zip/0\.tar.*Unpack"):
        folder.list()


def test_listing_the_masks_reads_no_metadata(folder):
    folder.write({"a.png": PNG, "a_mask.png": PNG, "metadata.csv": "pic,text\na.png,猫の写真".encode("shift_jis")})
    assert folder.captions(mask=str(folder.path), image_column="pic", encoding="shift_jis") == {"a.png": "猫の写真"}


def test_a_held_out_images_mask_is_not_given_to_its_namesake(folder):
    folder.write(
        dict.fromkeys(["train/1.png", "train/2.png", "train/2_mask.png", "test/1.png", "test/1_mask.png"], PNG)
    )
    folder.captions(mask=str(folder.path))
    assert [image.mask and image.mask.container.path for image in folder.plan.images] == [None, "train/2_mask.png"]
