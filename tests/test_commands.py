"""`init`, `plan`, `preview` and `cache`."""

import json
import os
import time
import uuid

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from tests.processes import steadytune
from tests.projects import encoded, metrics, photo, sets, write_files
from trainer.cache.maintenance import describe_cache, prune_cache, verify_cache
from trainer.commands.plan import forecast
from trainer.commands.preview import write_preview


def prune(project, forget=(), min_age_hours=24):
    return prune_cache(project.config(), forget=forget, min_age_hours=min_age_hours, dry_run=False)


def test_init_writes_a_config_that_runs_and_keeps_text_as_text(project):
    data = project.photos.rename(project.folder / "my: photos #1")
    caption = "no: {a} 'b' \"c\"\nmethod: full"
    arguments = ("init", "--model", project.model, "--data", data, "--caption", caption)
    steadytune(*arguments, cwd=project.folder)
    config = trainer.load_config(project.folder / "steadytune.yaml")
    assert (config.data.sources[0].path, config.data.sources[0].caption) == (str(data), caption)
    assert (config.method, config.data.resolution) == ("lora", 32)
    briefly = sets("train.steps=1", "sample.steps=1", "sample.images=1")
    job = steadytune("run", "--config", "steadytune.yaml", *briefly, "--json", cwd=project.folder)
    assert job.result["preprocess"]["samples"] == 11
    assert "exists already" in steadytune(*arguments, cwd=project.folder, status=2).log


@pytest.mark.parametrize("method", ["lora", "full"])
def test_plan_foretells_the_run_without_loading_weights(project, phases, method):
    settings = ("train.epochs=3", "data.sources.0.repeats=2", "train.precision=fp32", f"method={method}")
    project.set("checkpoint.every=100")
    plan = forecast(project.config(*settings), ranks=1)
    assert not [name for name in phases if name.startswith("loading")]
    assert [(b.height, b.width, b.samples) for b in plan.buckets] == [(32, 32, 5), (24, 40, 5), (40, 24, 1)]

    assert plan.steps == len(metrics(project.train(*settings)))
    assert "loading unet" in phases
    stored = sum(file.stat().st_size for file in project.cache.glob("shards/*/*"))
    assert plan.latent_bytes + plan.text_bytes == pytest.approx(stored, rel=0.05)

    job = steadytune("plan", "--config", project.file, *sets(*settings, "data.sources=[]"), "--json")
    assert (job.result["latent_bytes"], job.result["text_bytes"]) == (plan.latent_bytes, plan.text_bytes)
    assert "11 images, 22 with repeats" in job.log


def test_preview_shows_exactly_what_the_encoders_get(project, seams):
    clear = photo(50).convert("RGBA")
    clear.putalpha(100)
    write_files(project.photos, {"clear.png": encoded(clear), "clear.txt": " <b>\x1b[2J\r\nx", "bad.png": b"x"})
    out = project.folder / "preview"
    job = steadytune("preview", "--config", project.file, "--out", out, "--json")
    lines = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    assert [item["source"][-7:] for item in job.result["skipped"]] == ["bad.png"]

    seen = []
    seams.around_vae(lambda encode, _, pixels: seen.extend(pixels) or encode())
    assert {line["source"].removeprefix(f"{project.photos}/"): line["caption"] for line in lines} == project.captions()
    assert len(lines) == len(seen) == 12
    for line in lines:
        shown = torch.from_numpy(np.array(Image.open(out / line["image"]))).permute(2, 0, 1) / 127.5 - 1
        assert shown.shape == (3, line["height"], line["width"])
        assert any(torch.equal(shown, pixels) for pixels in seen)

    assert write_preview(project.config(), str(out), limit=3).samples == len(list(out.glob("images/*"))) == 3
    for path in (project.photos, project.photos / "**/*.png"):
        with pytest.raises(trainer.UsageError, match="inside a source"):
            write_preview(project.config(f"data.sources.0.path={path}"), str(project.photos / "preview"), limit=None)


def test_prune_removes_only_what_nothing_relies_on(project):
    project.preprocess("data.resolution=24")
    project.preprocess("data.resolution=16", "output_dir=other")
    project.preprocess("data.resolution=40", "output_dir=named", "cache.name=named")
    project.train("train.steps=1", "data.resolution=48")
    project.preprocess()
    before = describe_cache(project.config())
    assert sorted(data.resolution for data in before.data_sets) == [16, 32, 40, 48]

    command = ("cache", "prune", "--config", project.file, "--json")
    assert steadytune(*command, "--dry-run").result["bytes"] == before.unused_bytes > 0
    assert describe_cache(project.config()) == before
    assert steadytune(*command).result == {
        "manifests": 1,
        "shards": 1,
        "bytes": before.unused_bytes,
        "kept_recent_shards": 0,
    }
    info = steadytune("cache", "info", "--config", project.file, "--json")
    assert (info.result["unused_bytes"], len(info.result["data_sets"])) == (0, 4)
    assert "named: 11 samples for sdxl at 40 px" in info.log
    project.train("train.steps=2", "data.resolution=48", preprocess=False)
    assert not verify_cache(project.config("cache.name=named")).damaged

    assert prune(project, forget=["other"]).shards == 1
    assert project.encodes("data.resolution=40", "cache.name=named") == (0, 0)
    with pytest.raises(trainer.UsageError, match="no such name or run"):
        prune(project, forget=["nobody"])


def test_prune_spares_a_preprocess_in_progress_and_refuses_to_guess(project):
    project.preprocess()
    trainer.preprocess(project.config("data.resolution=16"), shard="0/2")
    assert (prune(project).shards, prune(project).kept_recent_shards) == (0, 1)

    (pointer,) = project.cache.glob("names/*")
    intact = pointer.read_bytes()
    pointer.write_bytes(b"{")
    with pytest.raises(trainer.UsageError, match="is damaged"):
        prune(project, min_age_hours=0)
    pointer.write_bytes(intact)

    leftover = next(project.cache.glob("shards/*")) / f".{uuid.uuid4().hex}.partial"
    leftover.touch()
    users_own = {"shards/data/0000.tar": "x", "manifests/mine/notes.json": "x"}
    write_files(project.cache, users_own)
    for file in (*project.cache.glob("shards/*/*"), *project.cache.glob("manifests/mine/*")):
        os.utime(file, (0, time.time() - 25 * 3600))
    assert prune(project).shards == 1
    assert not leftover.exists()
    assert all((project.cache / name).exists() for name in users_own)
    assert project.encodes() == (0, 0)


def test_plan_leaves_held_out_images_out_of_an_epoch_as_the_run_does(project):
    settings = ("train.epochs=1", "train.batch_size=1", "train.global_batch_size=1", "validation.split=0.5")
    steps = trainer.train(project.config(*settings, "validation.levels=1", "checkpoint.every=100")).step
    for config in (project.config(*settings), project.config(*settings, "data.sources=[]")):
        planned = forecast(config, 1)
        assert (steps, planned.steps, planned.held_out, planned.samples_per_epoch) == (5, 5, 6, 5)
