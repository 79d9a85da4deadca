"""The two promises: what a release wrote still opens, and what was written against it still works."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import trainer
from tests.interface import names
from tests.processes import steadytune
from tests.projects import distance, metrics, saved

RELEASED = Path(__file__).with_name("released")


def copy_of(release, folder):
    """The later release's runs use the first's model."""
    return shutil.copytree(RELEASED, folder / "released") / release


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_of("format-1", tmp_path))
    return folder


@pytest.mark.parametrize("preprocess", [True, False])
@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_run_resumes_encodes_nothing_and_arrives_at_that_releases_weights(
    release, preprocess, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(released := copy_of(release, tmp_path))
    shards, out = set(released.glob("cache/shards/*/*")), released / "out"
    groups = [file.name.partition("-")[0] for file in released.glob("expected/*.safetensors")]
    before = {group: saved(out, 4, group) for group in groups}
    # In two starts, so that the second goes on from a checkpoint of today's format.
    stopped = trainer.train(trainer.load_config("run.yaml", ["train.max_minutes=1e-9"]), preprocess=preprocess)
    result = trainer.train(trainer.load_config("run.yaml"), preprocess=preprocess)

    assert (stopped.resumed_from, result.resumed_from, result.step) == (4, 5, 8)
    assert set(released.glob("cache/shards/*/*")) == shards
    if preprocess:
        assert (result.preprocess.images_encoded, result.preprocess.captions_encoded) == (0, 0)
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
    for group, start in before.items():  # other CPUs round differently
        expected = load_file(released / f"expected/{group}-00000.safetensors")
        assert distance(saved(out, 8, group), expected) < 1e-3 * distance(start, expected)
    for file in ("metrics.jsonl", "validation.jsonl"):
        losses = [{line["step"]: line["loss"] for line in metrics(run, file)} for run in (out, released / "expected")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert len({line["test"] for line in metrics(out, "validation.jsonl")}) == 1


def test_a_released_best_checkpoint_outlives_keep(released):
    trainer.train(trainer.load_config("run.yaml", ["checkpoint.keep=1"]))
    assert sorted(folder.name for folder in released.glob("out/checkpoints/*")) == ["step-4", "step-8"]


def test_a_released_run_resumes_from_its_files_when_its_cache_is_gone(released):
    shutil.rmtree(released / "cache")
    result = trainer.train(trainer.load_config("run.yaml", ["train.max_minutes=1e-9"]))
    assert (result.resumed_from, result.preprocess.images_encoded > 0) == (4, True)


@pytest.mark.parametrize(
    ("release", "fault"), [("format-1", "has no thumbnails"), ("format-2", "gave class images no equal share")]
)
def test_no_new_run_begins_on_a_released_cache_that_would_mislead_it(release, fault, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(release, tmp_path))
    config = trainer.load_config("run.yaml", ["output_dir=new", "train.max_minutes=1e-9", "sample.every=null"])
    with pytest.raises(trainer.UsageError, match=fault):
        trainer.train(config, preprocess=False)
    assert trainer.preprocess(config).images_encoded == 0
    assert trainer.train(config, preprocess=False).step == 1


def test_a_released_run_that_takes_in_fewer_images_keeps_its_length_and_its_validation(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_of("format-2", tmp_path))
    (folder.parent / "format-1/plain/3.png").unlink()
    settings = ["train.min_steps=1", "checkpoint.allow_data_change=true", "sample.every=null"]
    assert trainer.train(trainer.load_config("run.yaml", settings)).step == 8
    assert len({line["test"] for line in metrics(folder / "out", "validation.jsonl")}) == 1


def test_extending_a_released_finished_run_keeps_its_exports_and_its_timesteps(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_of("format-2", tmp_path))
    results = {file.read_bytes() for file in folder.glob("finished/export/**/*.safetensors")}
    settings = ["output_dir=finished", "train.steps=3", "sample.every=null", "validation.split=0", "checkpoint.keep=1"]
    assert trainer.train(trainer.load_config("run.yaml", settings)).resumed_from == 2
    assert results < {file.read_bytes() for file in folder.glob("finished/export/**/*.safetensors")}
    first, second = (json.loads(file.read_text()) for file in folder.glob("finished/checkpoints/*/checkpoint.json"))
    assert first["timestep_density"] == second["timestep_density"] != []


def test_every_command_opens_what_a_release_wrote(released):
    def run(*words):
        return steadytune(*words, "--config", "run.yaml", "--json", cwd=released).result

    assert run("cache", "verify")["damaged"] == []
    (data_set,) = run("cache", "info")["data_sets"]
    assert (data_set["family"], data_set["samples"], data_set["resolution"]) == ("sdxl", 6, 32)
    assert run("cache", "prune", "--min-age", "0")["shards"] == 0
    plan = run("plan", "--set", "data.sources=[]")
    assert plan["buckets"] == [
        {"height": 32, "width": 32, "samples": 4, "references": [], "frames": 1},
        {"height": 24, "width": 40, "samples": 2, "references": [], "frames": 1},
    ]
    assert all("step-4" in path for path in run("export", "--checkpoint", "best")["exports"])
    assert (released / run("sample")["images"][0]["file"]).is_file()


def test_released_keys_flags_and_names_are_still_there():
    released = json.loads((RELEASED / "names.json").read_text())
    assert not set(released) - names()
