"""The same command again continues as if nothing had happened."""

import json
import re
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest

import trainer
from tests.processes import run_ranks, started_ranks
from tests.projects import (
    assert_identical_runs,
    assert_same_training,
    distance,
    edit_weights,
    flip_byte,
    metrics,
    resumed_copy,
    saved,
    saved_steps,
    sets,
)
from tests.seams import Seams
from trainer import RunError, UsageError
from trainer.base.digests import digest_values
from trainer.checkpoint.format import MARKER, Checkpoint, DamagedCheckpoint
from trainer.storage import LocalLocation


@pytest.fixture
def project(project):
    """Two micro-batches a step are enough to accumulate, and to end a step in mid-epoch."""
    return project.set("train.global_batch_size=4")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_kills_in_mid_epoch_and_mid_save_change_nothing(project, method):
    command = (project.file, *sets(f"method={method}"))
    run_ranks(*command, fault="kill_at_step:0:4", status=-signal.SIGKILL)
    assert [line["step"] for line in metrics(project.output)] == [1, 2, 3]
    run_ranks(*command, fault="kill_in_save:0:2", status=-signal.SIGKILL)
    assert saved_steps(project.output) == [2, 4]
    assert list(project.output.glob("checkpoints/.*/weights-*")), "the kill should have left half a checkpoint"
    assert run_ranks(*command, "--json").result["resumed_from"] == 4

    assert_identical_runs(project.output, project.train(f"method={method}", into="unbroken"), 6)
    assert not list(project.output.glob("checkpoints/.*"))


def test_three_ranks_resume_bit_for_bit_after_a_kill_and_after_a_signal(project):
    full = sets("method=full", "train.global_batch_size=6")
    run_ranks(project.file, *full, *sets(f"output_dir={project.folder / 'unbroken'}"), ranks=3)

    with started_ranks(project.file, *full, ranks=3, fault="kill_in_training:1:4") as ranks:
        for survivor in (ranks[0], ranks[2]):
            assert re.search(r"Rank 1 on \S+ died", survivor.finish(status=1).log)
    with started_ranks(project.file, *full, ranks=3, fault="terminate_at_step:2:5") as ranks:
        for rank in ranks:
            assert "Step 5 is saved" in rank.finish(status=128 + signal.SIGTERM).log
    assert run_ranks(project.file, *full, "--json", ranks=3).result["resumed_from"] == 5
    assert_identical_runs(project.output, project.folder / "unbroken", 6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_bit_for_bit(project, precision):
    unbroken = project.set(f"train.precision={precision}", "train.steps=4").train()
    resumed = project.train(into=resumed_copy(unbroken, 2).name)
    assert_identical_runs(resumed, unbroken, 4)
    scalers = [
        json.loads((run / "checkpoints/step-4/checkpoint.json").read_text())["loss_scaler"]
        for run in (resumed, unbroken)
    ]
    assert scalers[0] == scalers[1]
    assert (scalers[0] is not None) == (precision == "fp16")


def test_a_damaged_checkpoint_falls_back_to_the_one_before(project, caplog):
    unbroken = shutil.copytree(project.train("checkpoint.keep=2"), project.folder / "unbroken")
    assert saved_steps(project.output) == [4, 6]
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
    project.set("train.global_batch_size=2").train("train.steps=3", "checkpoint.every=1")
    for step in (2, 3):
        flip_byte(project.output / f"checkpoints/step-{step}/weights-00000.safetensors")
    project.train("train.steps=5", "checkpoint.every=5", "checkpoint.keep=2")
    assert saved_steps(project.output) == [1, 5]


def test_a_finished_run_only_exports_and_its_saved_config_repeats_it(project):
    project.train("train.steps=2")
    lines = metrics(project.output)
    export = project.output / "export/lora.comfy.safetensors"
    exported = export.read_bytes()
    export.unlink()
    assert trainer.train(trainer.load_config(project.output / "config.yaml")).resumed_from == 2
    assert metrics(project.output) == lines
    assert export.read_bytes() == exported


def test_the_global_batch_size_is_kept_from_the_checkpoint(project):
    project.set("optimizer.schedule=constant", "train.steps=3")
    project.train("train.steps=1")
    project.train("train.global_batch_size=")
    assert distance(saved(project.output, 3), saved(project.train(into="unbroken"), 3)) == 0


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


def test_any_flipped_bit_in_the_marker_is_noticed_or_changes_nothing(project):
    project.set("train.steps=2", "checkpoint.every=1", "train.precision=fp16").train()
    folder = LocalLocation(project.output / "checkpoints/step-2")
    intact = Checkpoint.open(folder).marker
    data = (folder / MARKER).read()
    version = data.index(b'"format": 2') + len('"format": ')
    random = np.random.default_rng(0)
    for position in (version, data.index(b"checksum"), *random.integers(len(data), size=150)):
        for bit in range(8):
            damaged = data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]
            (folder.path / MARKER).write_bytes(damaged)
            with suppress(DamagedCheckpoint):
                assert Checkpoint.open(folder).marker == intact and b'"checksum"' in damaged

    (folder / MARKER).write(data.replace(b'"step": 2', b'"step": 3'))
    assert trainer.train(project.config()).resumed_from == 1


def test_a_later_releases_keys_are_ignored_and_its_format_or_values_are_refused(project):
    file = project.train("train.steps=1") / "checkpoints/step-1/checkpoint.json"
    content = json.loads(file.read_text())
    del content["checksum"]

    def write_as_a_later_release(**changes):
        file.write_text(json.dumps(content | changes | {"checksum": digest_values(content | changes)}))

    config = content["provenance"]["config"]
    config["future"], config["lora"]["future"] = {"key": 1}, True
    write_as_a_later_release(future=1)
    assert trainer.export_checkpoint(project.config()) and trainer.sample(project.config("sample.steps=1"), "a dog")
    assert trainer.train(project.config("train.steps=1")).resumed_from == 1
    config["loss"]["kind"] = "future"
    for changes, words in (({}, r"(?s)loss\.kind .* later release"), ({"format": 3}, "format 3, from a later release")):
        write_as_a_later_release(**changes)
        with pytest.raises(UsageError, match=words):
            trainer.export_checkpoint(project.config())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("every", "keep", "sound"), [(1, 2, 2), (2, 1, 2), (3, 1, None)])
def test_after_a_divergence_a_lower_rate_resumes_from_before_it(project, caplog, every, keep, sound):
    """The update of step 3 ruins the weights, although its own loss and gradient are finite."""
    project.set("train.global_batch_size=2")
    settings = ("train.steps=6", "optimizer.schedule=constant", f"checkpoint={{every: {every}, keep: {keep}}}")
    with Seams() as ruin:
        ruin.on_update(3, lambda optimizer: optimizer.param_groups[0].update(lr=1e30))
        with pytest.raises(RunError, match=r"has diverged.*not finite.*Lower optimizer\.lr"):
            project.train(*settings)
    assert trainer.train(project.config(*settings, "optimizer.lr=1e-4")).resumed_from == sound
    assert "whose weights have diverged" in caplog.text
    assert saved_steps(project.output) == list(range(7 - keep, 7))


def test_a_denoiser_with_dropout_resumes_exactly_and_trains_alike_on_two_ranks(project):
    model, _ = project.own_model()
    config = json.loads((file := model / "unet/config.json").read_text())
    file.write_text(json.dumps(config | {"dropout": 0.3}))
    project.set(f"model.path={model}", "train.steps=4", "train.gradient_checkpointing=true")
    validation = "validation={split: 0.01, levels: 1}"
    unbroken = project.train(validation)
    resumed = project.train(validation, into=resumed_copy(unbroken, 2).name)
    assert_identical_runs(resumed, unbroken, 4)
    run_ranks(project.file, *sets(validation, f"output_dir={project.folder / 'two'}"), ranks=2)
    assert_same_training(project.folder / "two", unbroken, 4)

    plain = project.train(validation, "train.steps=1", f"model.path={project.model}", into="plain")
    assert metrics(plain)[0]["loss"] != metrics(unbroken)[0]["loss"]
    assert metrics(plain, "validation.jsonl")[0]["loss"] == metrics(unbroken, "validation.jsonl")[0]["loss"]
