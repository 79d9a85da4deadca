"""The best step is known from the checkpoints, whatever becomes of the logs."""

import contextlib
import shutil
from pathlib import Path

import pytest

import trainer
from tests.projects import flip_byte, metrics
from tests.seams import Seams

RUN = Path(__file__).with_name("released") / "format-1"
SETTINGS = ["sample.every=null", "checkpoint.keep=1"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run of eight steps whose best is step 4."""
    folder = shutil.copytree(RUN, tmp_path_factory.mktemp("best") / "run", ignore=shutil.ignore_patterns("out"))
    with contextlib.chdir(folder), Seams() as uphill:
        for step in range(5, 9):
            uphill.on_update(step, lambda optimizer: optimizer.param_groups[0].update(lr=-0.05))
        trainer.train(trainer.load_config("run.yaml", SETTINGS))
    assert min(metrics(folder / "out", "validation.jsonl"), key=lambda line: line["loss"])["step"] == 4
    return folder


@pytest.fixture
def config(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_run, tmp_path / "run"))
    return trainer.load_config("run.yaml", SETTINGS)


def best_export(config):
    return Path(trainer.export_checkpoint(config, checkpoint="best")[0]).parent.name


def test_the_best_checkpoint_is_found_and_kept_without_the_log(config):
    Path("out/validation.jsonl").unlink()
    assert best_export(config) == "step-4"
    longer = [*SETTINGS, "train.steps=9", "optimizer.lr=1e-9"]
    trainer.train(trainer.load_config("run.yaml", longer))
    assert sorted(folder.name for folder in Path("out/checkpoints").iterdir()) == ["step-4", "step-8", "step-9"]


def test_a_damaged_score_is_not_believed(config):
    score = Path("out/checkpoints/step-8/validation.json")
    score.write_text(score.read_text().replace('"loss": 0.2', '"loss": 0.1'))
    assert '"loss": 0.1' in score.read_text()
    flip_byte(Path("out/checkpoints/step-4/validation.json"), 0)
    assert best_export(config) == "step-4"
