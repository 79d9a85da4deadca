"""The two promises: what a release wrote still opens, and what was written against it still works."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import trainer
from tests.interface import interface
from tests.processes import steadytune
from tests.projects import distance, metrics, saved

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / "format-1", tmp_path / "released"))
    return folder


@pytest.mark.parametrize("preprocess", [True, False])
def test_a_released_run_resumes_encodes_nothing_and_arrives_at_that_releases_weights(released, preprocess, caplog):
    shards, out = set(released.glob("cache/shards/*/*")), released / "out"
    before = {group: saved(out, 4, group) for group in ("weights", "averaged")}
    result = trainer.train(trainer.load_config("run.yaml", ["checkpoint.keep=1"]), preprocess=preprocess)

    assert (result.resumed_from, result.step) == (4, 8)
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
    # Step 4 was the best in validation, so it outlives `checkpoint.keep`.
    assert sorted(folder.name for folder in out.glob("checkpoints/*")) == ["step-4", "step-8"]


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


def owner_of(name):
    """A parameter's function, a flag's command, or a key's section. Only in a new one may something be required."""
    return name.rpartition("(" if "(" in name else "." if name.startswith("key ") else " ")[0]


def test_released_keys_flags_and_names_keep_their_defaults_and_places():
    then, now = json.loads((RELEASED / "interface.json").read_text()), interface()
    assert {name: now.get(name, "gone") for name in then} == then
    newly_required = [name for name in now.keys() - then.keys() if "required" in str(now[name])]
    assert not [name for name in newly_required if owner_of(name) in set(map(owner_of, then))]
