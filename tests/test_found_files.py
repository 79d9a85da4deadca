"""Files that were merely found beside the images: what they may decide, and what they may not."""

import json

import pytest

from tests.listings import PNG, Folder
from trainer.cache.summary import summarise


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def warnings_of(folder):
    return "\n".join(summarise(folder.plan).warnings)


@pytest.mark.parametrize("caption", ["a sks dog", ""])
def test_a_found_file_does_not_replace_the_sources_caption(folder, caption):
    folder.write({"a.png": PNG, "credits.csv": "file,description\na.png,CC-BY", "old.json": '{"a.png": "a cat"}'})
    assert folder.captions(caption=caption) == {"a.png": caption}
    assert "credits.csv, old.json" in warnings_of(folder) and "data.sources.0.metadata" in warnings_of(folder)
    assert folder.captions(caption=caption, metadata=str(folder.path / "old.json")) == {"a.png": "a cat"}


def test_a_captioned_photo_that_a_row_mentions_is_no_control_image(folder):
    folder.write({"a.png": PNG, "b.png": PNG, "b.txt": "a cat", "notes.csv": "file,text,see also\na.png,a dog,b.png"})
    assert folder.captions() == {"a.png": "a dog", "b.png": "a cat"}


def test_checksums_and_numbers_as_captions_get_one_warning(folder, caplog):
    for caption in ("d41d8cd98f00b204e9800998ecf8427e", "7"):
        folder.write({"a.png": PNG, "sums.json": json.dumps({"a.png": caption})})
        folder.captions()
        assert "only a number" in warnings_of(folder)
        assert "number" not in "".join(record.msg for record in caplog.records)


def test_a_splits_file_names_the_images_in_its_folder(folder):
    for split in ("train", "test"):
        folder.write({f"{split}/1.png": PNG, f"{split}.csv": f"file,text\n1.png,for {split}"})
    assert folder.captions() == {"train/1.png": "for train"}
    assert folder.captions(split="test") == {"test/1.png": "for test"}
