"""The same command again continues as if nothing had happened."""

import json
import re
import signal

import pytest

import trainer
from tests.processes import run_ranks, started_ranks
from tests.projects import assert_identical_runs, distance, edit_weights, flip_byte, metrics, photo, saved, sets
from trainer import UsageError
from trainer.checkpoint.output import Output


@pytest.fixture
def project(project):
    """Two micro-batches a step are enough to accumulate, and to end a step in mid-epoch."""
    return project.set("train.global_batch_size=4")


def checkpoints(output):
    return sorted(folder.name for folder in (output / "checkpoints").glob("step-*"))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_kills_in_mid_epoch_and_mid_save_change_nothing(project, method):
    command = (project.file, *sets(f"method={method}"))
    run_ranks(*command, fault="kill_at_step:0:4", status=-signal.SIGKILL)
    assert [line["step"] for line in metrics(project.output)] == [1, 2, 3]
    run_ranks(*command, fault="kill_in_save:0:2", status=-signal.SIGKILL)
    assert checkpoints(project.output) == ["step-2", "step-4"]
    assert list(project.output.glob("checkpoints/.*/weights-*")), "the kill should have left half a checkpoint"
    assert run_ranks(*command, "--json").result["resumed_from"] == 4

    assert_identical_runs(project.output, project.train(f"method={method}", into="unbroken"), 6)
    assert not list(project.output.glob("checkpoints/.*"))


def test_three_ranks_resume_bit_for_bit_after_a_kill_and_after_a_signal(project):
    full = sets("method=full", "train.global_batch_size=6")
    run_ranks(project.file, *full, *sets(f"output_dir={project.folder / 'unbroken'}"), ranks=3)

    with started_ranks(project.file, *full, ranks=3, fault="kill_at_step:1:4") as ranks:
        for survivor in (ranks[0], ranks[2]):
            assert re.search(r"Rank 1 on \S+ died", survivor.finish(status=1).log)
    with started_ranks(project.file, *full, ranks=3, fault="terminate_at_step:2:3") as ranks:
        for rank in ranks:
            assert "Step 3 is saved" in rank.finish(status=128 + signal.SIGTERM).log
    assert run_ranks(project.file, *full, "--json", ranks=3).result["resumed_from"] == 3
    assert_identical_runs(project.output, project.folder / "unbroken", 6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_bit_for_bit(project, precision):
    settings = (f"train.precision={precision}", "optimizer.schedule=constant")
    project.train(*settings, "train.steps=3")
    unbroken = project.train(*settings, into="unbroken")
    assert_identical_runs(project.train(*settings), unbroken, 6)
    scalers = [
        json.loads((run / "checkpoints/step-6/checkpoint.json").read_text())["loss_scaler"]
        for run in (project.output, unbroken)
    ]
    assert scalers[0] == scalers[1]
    assert (scalers[0] is not None) == (precision == "fp16")


def test_a_damaged_checkpoint_falls_back_to_the_one_before(project, caplog):
    unbroken = project.train(into="unbroken")
    project.train("checkpoint.keep=2")
    assert checkpoints(project.output) == ["step-4", "step-6"]
    flip_byte(project.output / "checkpoints/step-6/optimizer-00000.safetensors")
    with (project.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert trainer.train(project.config()).resumed_from == 4
    assert "step-6/optimizer-00000.safetensors fails its checksum" in caplog.text
    assert_identical_runs(project.output, unbroken, 6)

    for folder in (project.output / "checkpoints").iterdir():
        (folder / "checkpoint.json").write_text("{")
    with pytest.raises(UsageError, match=r"Every checkpoint .* is damaged"):
        project.train()


def test_keep_counts_only_good_checkpoints(project):
    project.train("train.steps=3", "checkpoint.every=1")
    for step in (2, 3):
        flip_byte(project.output / f"checkpoints/step-{step}/weights-00000.safetensors")
    project.train("train.steps=5", "checkpoint.every=5", "checkpoint.keep=2")
    assert checkpoints(project.output) == ["step-1", "step-5"]


def test_a_finished_run_only_exports_and_its_saved_config_repeats_it(project):
    project.train()
    lines, export = metrics(project.output), project.output / "export/lora.comfy.safetensors"
    exported = export.read_bytes()
    export.unlink()
    assert trainer.train(trainer.load_config(project.output / "config.yaml")).resumed_from == 6
    assert metrics(project.output) == lines
    assert export.read_bytes() == exported


def test_the_global_batch_size_is_kept_from_the_checkpoint(project):
    constant = "optimizer.schedule=constant"
    project.train(constant, "train.steps=2")
    project.train(constant, "train.global_batch_size=")
    assert distance(saved(project.output, 6), saved(project.train(constant, into="unbroken"), 6)) == 0


def test_changes_since_the_checkpoint_are_refused_or_said(project, caplog):
    project.train("train.steps=2")
    other_model, use_other_model = project.own_model()
    edit_weights(other_model / "unet", lambda tensors: [tensor.mul_(1.01) for tensor in tensors.values()])
    for override, reason in {
        "lora.rank=4": "lora.rank was 8, and is now 4",
        "method=full": "method was lora, and is now full",
        use_other_model: "differ",
        "train.steps=1": "past the run's last step",
    }.items():
        with pytest.raises(UsageError, match=reason):
            project.train(override)

    project.train("train.steps=3", "optimizer.lr=0.5", project.own_model("moved")[1])
    assert "optimizer.lr was 0.001, and is now 0.5" in caplog.text
    assert metrics(project.output)[-1]["lr"] == 0.5


def test_a_run_holds_on_to_its_data(project, caplog):
    constant = "optimizer.schedule=constant"
    unbroken = project.train(constant, "train.steps=4", into="unbroken")
    project.train(constant, "train.steps=2")
    photo(99).save(project.photos / "new.png")
    with pytest.raises(UsageError, match=r"11 samples then, 12 now.*allow_data_change"):
        project.train(constant)

    assert_identical_runs(project.train(constant, "train.steps=4", preprocess=False), unbroken, 4)
    assert "keeps the data it began with" in caplog.text
    project.train(constant, "checkpoint.allow_data_change=true")
    assert "Since the checkpoint, the images" in caplog.text


def test_a_second_run_is_kept_out_of_the_output_folder(project, seams):
    seams.set_internal("output lock seconds", 0)
    with Output.of(project.config()).claimed(), pytest.raises(UsageError, match="Another run"):
        project.train()
