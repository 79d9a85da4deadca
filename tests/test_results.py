"""Results that can be trusted: they describe their own checkpoint, and nothing overwrites them."""

import json
import shutil
import tempfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import trainer
from tests.models import stock
from tests.projects import assert_identical_runs, metrics, pixels, rarely, resumed_copy, saved, saved_steps
from tests.seams import Seams
from trainer.checkpoint.output import Output
from trainer.checkpoint.retention import best_of, saved_scores
from trainer.storage import placing

LORA, COMFY = "pytorch_lora_weights.safetensors", "lora.comfy.safetensors"
QUICK = ("train.steps=2", "optimizer={lr: 0.02}", "checkpoint.every=1")
SAMPLE = "sample={prompts: [a dog], steps: 2}"


@pytest.fixture
def project(project):
    return project.set("train.global_batch_size=2")


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def test_a_finished_run_refuses_what_it_can_no_longer_follow(project):
    card = (project.train(*QUICK) / "export/README.md").read_text()
    for setting in ("optimizer.lr=0.5", "export.title=new", "seed=3", "lora.dropout=0.1", "loss.kind=huber"):
        with pytest.raises(trainer.UsageError, match=f"{setting.partition('=')[0]} was .* choose a new output_dir"):
            project.train(*QUICK, setting)
    with pytest.raises(trainer.UsageError, match="the warm-up is over"):
        project.train(*QUICK, "train.steps=3", "optimizer.warmup_steps=2")
    project.train(*QUICK, "train.precision=bf16", "train.batch_size=1", "export.dtype=bf16")  # on another machine
    assert (project.output / "export/README.md").read_text() == card and "in fp32" in card
    assert saved_steps(project.train(*QUICK, "optimizer.lr=0.5", "train.steps=3")) == [1, 2, 3]


def test_another_runs_weights_are_exported_under_their_own_name_and_folder(project):
    first = project.train(*QUICK, "captions.trigger=sks", into="first")
    second = (*QUICK, "export={every: 1, title: second}")
    snapshot = (project.train(*second) / "export/step-2" / LORA).read_bytes()
    file, _ = trainer.export_checkpoint(project.config(*second), checkpoint=first / "checkpoints/step-2")
    assert file == f"{project.output}/export/from-first-step-2/{LORA}"
    assert (header(file)["modelspec.title"], header(file)["modelspec.trigger_phrase"]) == ("first", "sks")
    assert (project.output / "export/step-2" / LORA).read_bytes() == snapshot


def test_the_card_and_a_warning_give_the_rank_that_a_starting_lora_keeps(project, caplog):
    start = project.train(*QUICK, into="start") / "export" / LORA
    card = project.train(*QUICK, f"lora={{init_from: {start}, rank: 32}}") / "export/README.md"
    assert "| Rank, alpha | 8, 8 |" in card.read_text()
    assert "keep their rank 8, though lora.rank is 32" in caplog.text


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["lora", "dora", rarely("lokr"), rarely("loha")])
def test_a_pruned_step_is_found_as_its_snapshot_and_no_picture_is_overwritten(project, kind):
    text = f"lora.text_encoder={kind != 'lokr'}"
    settings = (*QUICK, "train.steps=3", SAMPLE, "sample.every=1", "export.every=1", f"lora.kind={kind}", text)
    config = project.config(*settings, "checkpoint.keep=1", "export.title=my dog/2")
    trainer.train(config)
    assert saved_steps(project.output) == [3]
    pictures = {file: file.read_bytes() for file in project.output.glob("samples/*/*.png")}
    (during,) = project.output.glob("samples/step-1/*")
    for named in (1, project.output / "export/step-1"):
        (image,) = trainer.sample(config, checkpoint=named).images
        assert (pixels(image.file) - pixels(during)).abs().max() < 1.5 / 255
    files = {
        trainer.sample(project.config(*settings, f"sample.guidance={n}"), checkpoint=1).images[0].file
        for n in (2, 3, 3)
    }
    assert len(files) == 2 and all(file.read_bytes() == data for file, data in pictures.items())

    named = project.output / "export/snapshots/my-dog-2-step-1.safetensors"
    assert named.read_bytes() == (project.output / "export/step-1" / COMFY).read_bytes()
    again, _ = trainer.export_checkpoint(project.config(*settings), checkpoint=1, out=project.folder / "again")
    assert (header(again)["modelspec.title"], header(again)["steps"]) == ("my dog/2", "1")
    with pytest.raises(trainer.UsageError, match="no step 7, only 1, 2, 3"):
        trainer.sample(config, checkpoint=7)


def test_no_step_is_the_best_if_the_untrained_model_was_better(project, caplog):
    settings = (*QUICK, "optimizer.lr=0.1", "method=full", "validation={split: 0.2, levels: 1}")
    output = project.train(*settings)
    first, *later = (line["loss"] for line in metrics(output, "validation.jsonl"))
    assert first < min(later)
    assert "lowest before training" in caplog.text and "before training" in (output / "report.html").read_text()
    (output / "validation.jsonl").unlink()
    assert best_of(saved_scores(Output.of(project.config())))["step"] == 0
    with pytest.raises(trainer.UsageError, match="lowest before training"):
        trainer.export_checkpoint(project.config(*settings), checkpoint="best")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["lora", "dora", "loha", rarely("lokr"), "full"])
def test_strength_scales_the_change_to_every_weight(project, kind):
    alpha = 62 if kind == "loha" else 2
    method = (
        "method=full" if kind == "full" else f"lora={{kind: {kind}, rank: 2, alpha: {alpha}, targets: [to_q, conv1]}}"
    )
    config = project.config(*QUICK, SAMPLE, method)
    trainer.train(config)
    folders = [trainer.export_checkpoint(config, formats=["pipeline"], strength=n)[0] for n in (1, 0.4)]
    assert folders[1].endswith("export/step-2-strength-0.4/pipeline")
    base, whole, part = (load_file(f"{f}/unet/diffusion_pytorch_model.safetensors") for f in (project.model, *folders))
    assert any(not torch.equal(base[name], whole[name]) for name in base)
    torch.testing.assert_close(part, {name: base[name].lerp(whole[name], 0.4) for name in base})

    choices = ({"strength": 0.4}, {"checkpoint": folders[1]}, {"strength": 0}, {"checkpoint": "base"})
    scaled, merged, none, plain = (pixels(trainer.sample(config, **choice).images[0].file) for choice in choices)
    assert max((scaled - merged).abs().max(), (none - plain).abs().max()) < 1.5 / 255 < (scaled - plain).abs().max()


def test_an_exported_strength_is_diffusers_own_and_a_wrong_one_is_refused(project):
    project.train(*QUICK)
    file, _ = trainer.export_checkpoint(config := project.config(*QUICK), strength=-0.5)
    assert header(file)["strength"] == "-0.5"
    ours, theirs = stock(project.model), stock(project.model)
    ours.load_lora_weights(file)
    theirs.load_lora_weights(project.output / "export" / LORA)
    ours.fuse_lora()
    theirs.fuse_lora(lora_scale=-0.5)
    weights = [{n: t for n, t in pipe.unet.state_dict().items() if "lora" not in n} for pipe in (ours, theirs)]
    torch.testing.assert_close(*weights)
    for options, words in (
        ({"strength": float("nan")}, "from -10 to 10"),
        ({"strength": 2, "checkpoint": "base"}, "whole"),
    ):
        with pytest.raises(trainer.UsageError, match=words):
            trainer.export_checkpoint(config, **options)


def test_a_branch_goes_on_exactly_and_outlives_the_run_that_it_came_from(project):
    whole = project.train()
    trunk = resumed_copy(whole, 2)
    start = f"checkpoint.start_from={trunk}/checkpoints/step-2"
    assert_identical_runs(branch := project.train(start, into="branch"), whole, 6)
    with pytest.raises(trainer.UsageError, match="has checkpoints of its own"):
        project.train(start)
    shutil.rmtree(trunk)
    assert_identical_runs(project.train(start, into=resumed_copy(branch, 2).name), whole, 6)
    for path, words in ((trunk, "is not a checkpoint"), (whole / "checkpoints/step-6", "would change nothing")):
        with pytest.raises(trainer.UsageError, match=words):
            project.train(f"checkpoint.start_from={path}", "seed=1", into="other")
    assert not saved_steps(project.folder / "other")


@pytest.mark.parametrize("in_store", [False, rarely(True)])
def test_a_rewind_happens_once_and_sets_the_later_work_aside(project, request, in_store):
    settings = ["export.every=2"]
    if in_store:
        bucket = request.getfixturevalue("bucket")
        settings += [f"output_dir={bucket.url}/out", bucket.access()]
    root = Output.of(config := project.config(*settings)).root
    trainer.train(config)
    trainer.export_checkpoint(config, strength=0.5)
    later = {file.path: (root / file.path).read() for file in root.files() if "step-6" in file.path}
    rewinding = (*settings, "checkpoint.start_from=2", "optimizer.lr=0.01", "train.steps=4")
    with pytest.raises(trainer.UsageError, match=r"lora\.rank was 8"):
        trainer.train(project.config(*rewinding, "lora.rank=2"))
    assert not (root / "rewound").files()

    def crash_half_way(move, source, target):
        if str(source).endswith("export/step-6"):
            raise ZeroDivisionError
        move(source, target)

    with Seams() as seams, pytest.raises(ZeroDivisionError):
        seams.wrap(placing, "move", crash_half_way)
        trainer.train(project.config(*rewinding))
    assert trainer.train(project.config(*rewinding)).resumed_from == 2
    assert len(later) == 10 and {path: (root / "rewound/1" / path).read() for path in later} == later
    assert not [file for file in root.files() if "step-6" in file.path and not file.path.startswith("rewound")]
    rates = [json.loads(line)["lr"] for line in (root / "metrics.jsonl").read().splitlines()]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-2, 5e-3])
    assert trainer.train(project.config(*rewinding, "train.steps=5")).resumed_from == 4
    with pytest.raises(trainer.UsageError, match="To start again, branch"):
        trainer.train(project.config(*rewinding, "train.steps=6", "optimizer.lr=0.001"))
    assert trainer.train(project.config(*rewinding, "train.steps=6", "optimizer.schedule_start=5")).resumed_from == 5


def test_a_run_that_begins_anew_moves_the_earlier_results_aside_but_not_the_users_files(project):
    output = project.train(*QUICK, "export.every=1")
    results = {file.relative_to(output): file.read_bytes() for file in output.glob("export/**/*.*")}
    (output / "export/notes.txt").write_text("mine")
    shutil.rmtree(output / "checkpoints")
    with pytest.raises(trainer.UsageError, match=r"lora\.init_from .* Choose a new output_dir"):
        project.train(*QUICK, f"lora.init_from={output}/export/{LORA}")
    project.train(*QUICK, "seed=1")
    assert {path: (output / "earlier/1" / path).read_bytes() for path in results} == results
    assert len(metrics(output / "earlier/1")) == 2
    assert sorted(file.name for file in output.glob("export/*") if file.suffix == ".txt" or "step" in file.name) == [
        "notes.txt"
    ]


def test_an_ended_runs_curves_are_kept_even_if_its_exports_were_taken_away(project):
    lines = metrics(output := project.train(*QUICK))
    for name in ("checkpoints", "export"):
        shutil.rmtree(output / name)
    assert metrics(project.train(*QUICK, "seed=1") / "earlier/1") == lines


def test_a_rewind_moves_checkpoints_that_lie_on_another_disk(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        project.output.mkdir()
        (project.output / "checkpoints").symlink_to(other_disk)
        last = saved(project.train(*QUICK), 2)
        project.train(*QUICK, "checkpoint.start_from=1", "seed=1")
        torch.testing.assert_close(saved(project.output / "rewound/1", 2), last, rtol=0, atol=0)


def test_a_trial_of_a_few_steps_does_not_fix_a_new_runs_length(project):
    project.set("train.global_batch_size=8").train("train.steps=1")  # an epoch is then under three steps
    assert saved_steps(project.train("train.epochs=1", "train.min_steps=3"))[-1] == 3
