"""Models and data sets by hub id, through the real clients."""

import shutil
import sys

import pytest

import trainer
from tests.hub import Hub
from tests.processes import Job
from tests.projects import assert_identical_runs, pairs
from tests.tables import dataset_of

# The clients read their endpoint when they are imported, so all of it happens in one fresh process.
SCRIPT = """
import sys, trainer.cli.invocation
trainer.cli.invocation.import_libraries()
for line in sys.argv[2:]:
    try:
        result = trainer.train(trainer.load_config(sys.argv[1], line.split()))
        print("done", result.preprocess.samples, result.preprocess.images_encoded)
    except trainer.UsageError as error:
        print("refused", error)
"""


def attempts(project, hub, *overrides):
    with Job([sys.executable, "-c", SCRIPT, project.file, *overrides], hub.environment) as job:
        return [line for line in job.finish().log.splitlines() if line.startswith(("done", "refused"))]


@pytest.fixture
def hub(project):
    project.set("train.steps=2", "train.global_batch_size=2")
    model, _ = project.own_model()
    for weights in list(model.glob("*/*.safetensors")):
        shutil.copy(weights, weights.with_suffix(".fp16.safetensors"))
        weights.with_suffix(".bin").write_bytes(b"a pickle")
    trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"], out=model)

    data, photos = project.folder / "repository", pairs(project.photos)
    for name, rows in {
        "train-00000-of-00002": photos[:4],
        "train-00001-of-00002": photos[4:],
        "test-00000-of-00001": photos[:2],
    }.items():
        dataset_of(rows).to_parquet(data / f"data/{name}.parquet")
    with Hub(
        {"someone/model": model, "someone/vae": model / "vae", "someone/photos": data}, project.folder / "hf"
    ) as server:
        yield server


@pytest.mark.exhaustive
def test_a_model_and_a_data_set_from_the_hub_train_as_local_ones_do(project, hub):
    both = "model.path=someone/model model.variant=fp16 data.sources.0.path=someone/photos"
    lines = attempts(
        project,
        hub,
        both,
        f"{both} data.sources.0.split=test output_dir=test",
        f"{both} data.sources.0.split=validation",
        "data.sources.0.path=someone/absent",
        "model.path=someone/absent",
        "model.path=gated/model",
    )
    assert lines[:2] == ["done 11 11", "done 2 0"]
    assert "has no split `validation`, only train, test" in lines[2]
    assert "someone/absent is not a folder here, and the hub did not provide it as a data set" in lines[3]
    assert "model.path: someone/absent is not a folder here" in lines[4]
    assert "is gated" in lines[5]
    assert_identical_runs(project.output, project.train(into="local"), 2)

    weights = [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]
    assert len(weights) == 4
    assert all(".fp16." in name for name in weights)


@pytest.mark.exhaustive
def test_a_new_commit_of_a_data_set_costs_only_its_changed_files(project, hub):
    assert attempts(project, hub, "data.sources.0.path=someone/photos") == ["done 11 11"]
    (hub.repositories["someone/photos"] / "README.md").write_text("Photos")
    hub.downloads.clear()
    assert attempts(project, hub, "data.sources.0.path=someone/photos") == ["done 11 0"]
    assert not [name for name in hub.downloads if name.endswith("00001-of-00002.parquet")]


@pytest.mark.exhaustive
def test_a_single_file_and_a_vae_come_from_the_hub_too(project, hub):
    single = "model.path=someone/model/model.safetensors model.base=someone/model train.steps=1"
    lines = attempts(project, hub, f"{single} model.vae=someone/vae", "model.path=someone/model/absent.safetensors")
    assert lines == ["done 11 11", "refused model.path: someone/model has no file absent.safetensors."]
    weights = [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]
    assert weights == ["model.safetensors", "diffusion_pytorch_model.safetensors"]
