"""`steadytune compare`."""

import json
import shlex

import pytest
import torch
import transformers
from PIL import Image

import trainer
from tests.processes import started_ranks, steadytune
from tests.projects import Project, assert_same_sample, metrics, pixels, rarely
from trainer.commands.compare import CompareRequest, compare_runs
from trainer.commands.compare.grid import BASE_ROW, GridRow
from trainer.commands.compare.scores import RowScores, recommend_by_scores

PROMPT = '<script>alert("a")</script> dog'
QUICK = (
    "train.steps=2",
    "train.global_batch_size=2",
    "optimizer={lr: 0.05}",
    "lora.alpha=8",
    "checkpoint.every=1",
    "sample.steps=2",
)
RUNS = {
    "whole": ("method=full", "optimizer.lr=0.002"),
    "<b>a & #1": ("export.every=1", "checkpoint.keep=1"),
    "text": ("lora={kind: dora, rank: 2, targets: [to_k, conv1], text_encoder: true}",),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory, model, photos):
    project = Project(tmp_path_factory.mktemp("compared"), model, photos).set(
        *QUICK, "validation={split: 0.1, levels: 1}"
    )
    project.runs = {
        name: project.config(f"output_dir='{project.folder / name}'", *settings) for name, settings in RUNS.items()
    }
    for config in project.runs.values():
        trainer.train(config)
    return project


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    transformers.Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dino"))
    return str(folder)


def compare(project, out, names=RUNS, **options):
    return compare_runs(CompareRequest([str(project.folder / name) for name in names], str(out), **options))


def test_every_cell_is_that_sample_and_the_denoiser_is_loaded_once(project, tmp_path, phases):
    result = compare(project, tmp_path, list(RUNS)[1:], prompts=[PROMPT])
    assert (len(result["rows"]), phases.count("loading unet")) == (1 + 2 * 2, 1)
    result = compare(project, tmp_path, prompts=[PROMPT], strengths=[1, 0.5], steps=[1])
    assert [row["run"] for row in result["rows"][::2]] == [None, "<b>a & #1", "text", "whole"]
    seen = []
    for row in result["rows"]:
        choice = {"checkpoint": row["step"], "strength": row["strength"]} if row["run"] else {"checkpoint": "base"}
        (image,) = trainer.sample(project.runs[row["run"] or "text"], [PROMPT], out=tmp_path / "alone", **choice).images
        assert_same_sample(file := tmp_path / row["images"][0]["file"], image.file)
        assert all((pixels(file) - other).abs().max() > 2 / 255 for other in seen)
        seen.append(pixels(file))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flux1-dev", ["train.quantise=int8"]),
        rarely("flux1-dev", ["lora.kind=lokr"]),
        *(rarely(name, []) for name in ("kontext", "sd1-controlnet", "wan22-low", "anima")),
    ],
)
def test_other_kinds_of_model_are_swapped_rightly(family_project, dino, name, settings):
    project = family_project(name).set(*QUICK, "sample.steps=4", "sample.prompts=[a dog]", *settings)
    project.train()
    options = {"strengths": [0.7], "score_model": dino, "overrides": ["sample.images=1"]}
    *_, last = compare(project, project.folder / "page", ["out"], **options)["rows"]
    (image,) = trainer.sample(project.config(), strength=0.7).images
    assert_same_sample(project.folder / "page" / last["images"][0]["file"], image.file)


def test_ranks_share_the_grid(project, tmp_path):
    alone = compare(project, tmp_path / "alone", prompts=["a"], steps=[2], overrides=["sample.images=2"])
    words = [*(project.folder / name for name in RUNS), "--out", tmp_path, "--prompt", "a", "--step", 2]
    faults = "report_sampling:0:0 report_sampling:1:0"
    with started_ranks(project.file, *words, "--set", "sample.images=2", verb="compare", ranks=2, fault=faults) as jobs:
        assert [job.finish().log.count("decoded a picture") for job in jobs] == [4, 4]
    assert json.loads((tmp_path / "comparison.json").read_text())["rows"] == alone["rows"]
    for image in (image for row in alone["rows"] for image in row["images"]):
        assert_same_sample(tmp_path / image["file"], tmp_path / "alone" / image["file"])


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_shows_it_all_as_text_and_fits_a_phone(project, tmp_path, dino, browser_page, width):
    result = compare(project, tmp_path, list(RUNS)[1:], prompts=[PROMPT], steps=[2], score_model=dino)
    browser_page.set_viewport_size({"width": width, "height": 4000})
    browser_page.goto(f"file://{tmp_path}/index.html", wait_until="networkidle")
    find = browser_page.locator
    assert find("script").count() == 0 and find("#grid thead .clamped").all_text_contents() == [PROMPT] * 4
    assert find("#grid tbody b").all_text_contents() == ["Base model", "<b>a & #1", "text"]
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert find("#grid td img").evaluate_all("all => all.map(image => image.naturalWidth)") == [32] * 12
    assert f"likeness {result['rows'][1]['likeness']:.2f}" in find("#grid tbody th").nth(1).inner_text()
    assert find("figure", has_text="Validation loss").locator("polyline").count() == 2
    differences = [row.split() for row in find("#differences tr").all_inner_texts()]
    assert ["lora.kind", "lora", "dora"] in differences and not any(row[0] == "seed" for row in differences)


def test_without_scores_the_validation_loss_decides_and_the_printed_command_works(project, tmp_path):
    result = steadytune(
        "compare", *list(RUNS)[1:], "--out", tmp_path, "--prompt", "a", "--json", cwd=project.folder
    ).result
    losses = {
        (n, line["step"]): line["loss"]
        for n in list(RUNS)[1:]
        for line in metrics(project.folder / n, "validation.jsonl")
    }
    chosen = result["recommended"]
    assert (chosen["run"], chosen["step"]) == min(losses, key=losses.get)
    (file, _) = steadytune(*shlex.split(chosen["command"])[1:], "--json", cwd=project.folder).result["exports"]
    assert f"{chosen['run']}/export/step-{chosen['step']}/" in file


def test_a_copy_of_a_training_image_is_flagged(project, tmp_path, dino, monkeypatch):
    (image,) = trainer.sample(project.runs["text"], ["a"], out=tmp_path / "data").images
    Image.new("RGB", (32, 32), "red").save(tmp_path / "data/red.png")
    moved = [f"data.sources=[{{path: {tmp_path}/data, caption: a}}]", "sample.images=1", f"cache.path={tmp_path}/cache"]
    monkeypatch.setattr("trainer.commands.compare.page.NEAR_COPY", 0.99999)  # a random network tells little apart
    rows = compare(project, tmp_path, ["text"], prompts=["a"], steps=[2], score_model=dino, overrides=moved)["rows"]
    assert [row["images"][0]["near_copy_of"] for row in rows] == [None, image.file]


def test_the_least_training_that_is_nearly_as_like_and_sound_is_recommended():
    def recommend(*rows):
        scores = {GridRow(0, step, 1): RowScores(like, spread, [(near, 0)]) for step, like, spread, near in rows}
        return recommend_by_scores({BASE_ROW: RowScores(0.2, 0.6, [(0.3, 0)])} | scores, training_diversity=0.3)

    rows = [(1, 0.4, 0.5, 0.5), (2, 0.58, 0.4, 0.7), (3, 0.6, 0.3, 0.8), (4, 0.7, 0.1, 0.8), (5, 0.8, 0.3, 0.99)]
    row, reason = recommend(*rows)
    assert row.step == 2 and "0.58" in reason and "near-copies: 1 row" in reason and "diversity: 1 row" in reason
    assert recommend(*rows[3:]).row is recommend((1, 0.21, 0.5, 0.3)).row is None


def test_what_cannot_be_compared_is_refused_before_any_picture(project, family_project, tmp_path):
    other = family_project("sd1").train(*QUICK)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    for names, out, options, words in (
        (["text", other], "a", {}, "different base models"),
        (["nothing"], "a", {}, "has no checkpoint"),
        (["text"], "a", {"steps": [9]}, "none of these steps, only 1, 2"),
        (["text"], "a", {"strengths": [0]}, "always shown"),
        (["text"], "a", {"score_model": str(project.model / "vae")}, "--score-model"),
        (["text"], "a", {"overrides": ["sample.images=9999"]}, "over the limit"),
        (["text"], "site", {}, "not an earlier comparison"),
    ):
        with pytest.raises(trainer.UsageError, match=words):
            compare(project, tmp_path / out, names, prompts=["a"], **options)
    assert not list(tmp_path.rglob("*.png"))


def test_progress_counts_each_picture_once(project, tmp_path, seams):
    """Reading a checkpoint's files reports progress too, and happens between two pictures."""
    reporting = []
    seams.on_progress(reporting.append)
    compare(project, tmp_path, ["text"], prompts=["a"], steps=[2])
    assert {(phase.done, phase.total) for phase in reporting if phase.name == "sampling"} == {(2, 2)}
