"""The page that `preview` writes."""

import html
import re

import pytest
from PIL import Image

from tests.projects import encoded, photo, write_files
from trainer import UsageError
from trainer.commands import preview
from trainer.commands.plan import forecast
from trainer.commands.preview import write_preview

HOSTILE = "\"'><script>alert(1)</script> {{ 7 * 7 }} &amp;"


def page_of(project, *settings, limit=None):
    write_preview(project.config(*settings), str(project.folder / "preview"), limit)
    return (project.folder / "preview/index.html").read_text()


def cards_of(page):
    """Each card's markup, by its file's name."""
    cards = re.findall(r"<figure.*?</figure>", page, re.DOTALL)
    return {re.findall(r"<small>(.*?)</small>", card)[-1].rpartition("/")[2]: card for card in cards}


def test_suspicious_images_come_first_and_say_why(project):
    shape = Image.new("L", (32, 32))
    shape.paste(255, (8, 8, 24, 24))
    odd = {
        "z-small.png": (photo(40, (16, 16)), "Enlarged"),
        "z-blank.png": (Image.new("RGB", (64, 64), "red"), "Blank"),
        "z-shape.png": (shape, "like a mask"),
        "z-copy.jpg": (photo(1), f"Looks the same as {project.photos}/01.png"),
        "z-bare.png": (photo(41), "No caption"),
    }
    for name, (picture, _) in odd.items():
        picture.save(project.photos / name)
        (project.photos / name).with_suffix(".txt").write_text("" if "bare" in name else "a dog")
    cards = cards_of(page_of(project, "captions.trigger=sks"))
    assert set(list(cards)[:5]) == odd.keys() - {"z-small.png"} | {"01.png"} and list(cards)[5] == "z-small.png"
    assert all(words in cards[name] for name, (_, words) in odd.items())
    assert (len(cards), sum('class="failed"' in card for card in cards.values())) == (16, 6)


def test_each_image_is_beside_its_caption_mask_and_bucket(project):
    files = {"a.png": encoded(photo(0, (120, 70))), "a.txt": "a dog", "b.png": encoded(photo(1)), "b.txt": "a cat"}
    write_files(project.empty_photos(), files | {"cut.jpg": encoded(photo(2, (200, 200)), "JPEG")[:-900]})
    masks = {"a.png": ((120, 70), 200), "b.png": ((64, 64), 0), "cut.png": ((64, 64), 255)}
    write_files(project.folder / "masks", {name: encoded(Image.new("L", *mask)) for name, mask in masks.items()})
    page = page_of(project, f"data.sources.0.mask={project.folder / 'masks'}", "data.flip=true")
    cards = cards_of(page)
    assert list(cards) == ["b.png", "a.png"] and "mask hides nearly all" in cards["b.png"]
    assert ">a dog<" in cards["a.png"] and "Bucket 40 &times; 24, from 120 &times; 70" in cards["a.png"]
    _, mask = (Image.open(project.folder / "preview" / file) for file in re.findall('src="(.*?)"', cards["a.png"]))
    assert (mask.size, mask.getextrema()) == ((40, 24), (200, 200))
    linked = set(re.findall('(?:src|href)="(.*?)"', page))
    assert len(linked) == 6 and all((project.folder / "preview" / file).is_file() for file in linked)
    assert re.search(r"cut.jpg</td><td>the image is damaged", page)


def test_the_page_marks_what_the_run_holds_out(project):
    cards = cards_of(page_of(project, "validation.split=0.2"))
    planned = forecast(project.config("validation.split=0.2"), 1).held_out_images
    assert {name for name, card in cards.items() if "held out" in card} == {n.rpartition("/")[2] for n in planned}
    assert len(planned) == 3


def test_users_text_stays_text(project):
    name = HOSTILE.replace("/", "")
    write_files(project.photos, {f"{name}.png": encoded(photo(1)), f"{name}.txt": HOSTILE, f"bad{name}.png": b""})
    page = page_of(project)
    assert "<script" not in page and f">{HOSTILE}<" in html.unescape(page)


def test_the_page_states_its_limits(project, monkeypatch):
    assert '<p id="limits" class="faint"></p>' in page_of(project)
    monkeypatch.setattr(preview, "_CARDS_SHOWN", 2)
    monkeypatch.setattr(preview, "_MOST_COMPARED", 3)
    page = page_of(project, limit=4)
    assert len(cards_of(page)) == 2
    assert all(words in page for words in ("only 4 evenly", "first 2 of 4 images", "among more than 3 images"))


def test_someone_elses_page_is_not_overwritten(project):
    write_files(project.folder / "preview", {"index.html": "mine"})
    with pytest.raises(UsageError, match=r"an index\.html that no preview wrote"):
        page_of(project)
