"""Each recipe's effect, against a value that is worked out here."""

import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file

import trainer
from tests.faults import AND
from tests.models import stock
from tests.processes import run_ranks
from tests.projects import (
    assert_identical_runs,
    assert_same_training,
    distance,
    edit_weights,
    metrics,
    pixels,
    resumed_copy,
    saved,
    sets,
)
from tests.seams import noised
from trainer.base.optional_imports import import_extra
from trainer.cache.reader import CacheReader
from trainer.families import open_family

ONE_STEP = ("train.steps=1", "optimizer.warmup_steps=0")
EVERY_STEP = ("train.steps=3", "checkpoint.every=1", "optimizer.warmup_steps=0", "optimizer.schedule=constant")
LORA_FILE = "export/pytorch_lora_weights.safetensors"


def first_errors(project, passes):
    """Those of the untrained model in step 1, with their batches' timesteps."""
    family = open_family(project.config())
    denoiser, batches = family.components.load(family.denoiser), [batch for _, batch in passes]
    errors = [family.denoise({family.denoiser: denoiser}, b.noisy, b.timesteps, b.inputs) - b.target for b in batches]
    return [error for batch in errors for error in batch], torch.cat([batch.timesteps for batch in batches])


def test_huber_is_the_square_of_small_errors_and_a_line_for_large_ones(project, seams):
    """With a delta of 3: 0.1 squared, the corner of a 3-4-5 triangle, and a slope of twice the delta."""
    model, override = project.own_model()
    edit_weights(model / "unet", lambda tensors: [t.zero_() for name, t in tensors.items() if "conv_out" in name])
    errors = {1: 0.1, 2: -4, 3: 1000, 4: 1001}  # of a prediction that is always zero
    seams.on_batch(lambda _, batch: batch.noise.fill_(errors[batch.micro_batch.step]))
    project.train(override, "train.steps=4", "train.global_batch_size=2", "loss={kind: huber, huber_delta: 3}")
    small, corner, large, larger = (line["loss"] for line in metrics(project.output))
    assert (small, corner, larger - large) == pytest.approx((0.01, 12, 6), rel=2e-3)


@pytest.mark.parametrize("name", ["sd1", "sd2", "flux1-dev"])
def test_min_snr_weighs_the_clean_latents_error_by_the_capped_snr(family_project, passes, name):
    project = family_project(name)
    project.train(*ONE_STEP, "loss.min_snr_gamma=0.5")
    errors, timesteps = first_errors(project, passes)
    if name == "flux1-dev":
        snr, to_clean = ((1 - timesteps) / timesteps) ** 2, timesteps**2
    else:
        snr = compute_snr(DDPMScheduler.from_pretrained(project.model / "scheduler"), timesteps)
        to_clean = 1 / snr if name == "sd1" else 1 / (1 + snr)
    assert (snr > 0.5).any() and (snr < 0.5).any()
    expected = (torch.stack([error.square().mean() for error in errors]) * to_clean * snr.clamp(max=0.5)).mean()
    assert metrics(project.output)[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_noise_offset_moves_whole_channels_and_the_range_bounds_the_timesteps(family_project, passes):
    project = family_project("sd1")
    project.train("train.steps=4", into="plain")
    plain = [batch for _, batch in passes]
    passes.clear()
    project.train("train.steps=4", "loss.noise_offset=0.3", "timesteps.range=[0.25, 0.5]")
    offsets = [(new.target - old.target).flatten(2) for old, (_, new) in zip(plain, passes, strict=True)]
    assert max(offset.std(2).max() for offset in offsets) < 1e-6
    assert torch.cat([offset.mean(2) for offset in offsets]).std().item() == pytest.approx(0.3, rel=0.2)
    for old, (_, new) in zip(plain, passes, strict=True):
        assert torch.equal(new.timesteps, 250 + old.timesteps // 4)


def test_zero_terminal_snr_ends_in_pure_noise_in_training_and_in_the_export(family_project):
    project, settings = family_project("sd1"), ("model.zero_terminal_snr=true", "model.prediction_type=v_prediction")
    model, override = project.own_model()
    index = model / "model_index.json"  # SD 1.5's own scheduler cannot do it
    index.write_text(index.read_text().replace("DDIMScheduler", "PNDMScheduler"))
    config = project.config(override, *settings)
    clean, noise = torch.randn(2, 1, 4, 2, 2)
    noisy, _, target = noised(open_family(config).noise_process(config.timesteps), clean, noise, torch.tensor([0.9999]))
    torch.testing.assert_close((noisy, target), (noise, -clean))

    export = project.train(override, *ONE_STEP, *settings, "export={merged: true, single_file: true}") / "export"
    scheduler = stock(export / "pipeline").scheduler
    scheduler.set_timesteps(4)
    assert scheduler.alphas_cumprod[scheduler.timesteps[0]] == 0
    assert "ztsnr" in load_file(export / "model.safetensors")
    with pytest.raises(trainer.UsageError, match="v_prediction"):
        project.train(settings[0], into="epsilon")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "cached"), [("sdxl", True), ("z-image", False)])
def test_dropout_gives_the_unconditional_embedding_at_its_rate(family_project, passes, name, cached):
    project = family_project(name)
    settings = (f"cache.captions={cached}", "cache.name=dropout", *["model.max_tokens=24"] * (not cached))
    project.train(*settings, "captions.dropout=0.3", "train={steps: 2, batch_size: 4, global_batch_size: 240}")
    unconditional = CacheReader(project.manifest(*settings)).prompt(None)
    dropped = [
        [torch.equal(batch.inputs["text"][part][row], tensor) for part, tensor in unconditional.items()]
        for _, batch in passes
        for row in range(len(batch.noisy))
    ]
    assert all(any(parts) == all(parts) for parts in dropped)
    assert sum(map(all, dropped)) / len(dropped) == pytest.approx(0.3, abs=0.07)


def test_the_ema_is_the_hand_computed_one_and_is_what_is_exported(project):
    project.train(*EVERY_STEP, "ema.decay=0.3")
    average = saved(project.output, 1)
    for step, decay in ((2, 3 / 12), (3, 0.3)):
        average = {name: decay * average[name] + (1 - decay) * w for name, w in saved(project.output, step).items()}
    torch.testing.assert_close(saved(project.output, 3, "averaged"), average, rtol=1e-5, atol=1e-8)

    trainer.export_checkpoint(project.config("export.averaged=false"), out=project.folder / "raw/export")
    name = next(name for name in average if "lora_B" in name)
    for folder, expected in ((project.output, average), (project.folder / "raw", saved(project.output, 3))):
        torch.testing.assert_close(load_file(folder / LORA_FILE)[name], expected[name] / 4, rtol=1e-5, atol=1e-8)
    assert_identical_runs(project.output, project.train(*EVERY_STEP, into="without"), 3)


def test_lora_plus_multiplies_the_up_matrices_rate_and_rslora_the_scale(project):
    """Adam's first step moves each weight by its rate."""
    project.train(*ONE_STEP, "optimizer.lora_plus=4", "optimizer.eps=1e-16", "lora.rank_stabilised=true")
    ups = {name: up for name, up in saved(project.output, 1).items() if "lora_B" in name}
    assert torch.cat([up.flatten() for up in ups.values()]).abs().median().item() == pytest.approx(4e-3, rel=1e-3)
    exported = load_file(project.output / LORA_FILE)
    torch.testing.assert_close({name: exported[name] for name in ups}, {n: up * 2 / 8**0.5 for n, up in ups.items()})

    same_scale = project.train(*ONE_STEP, f"lora.alpha={2 * 8**0.5}", into="plain")
    assert metrics(project.output)[0]["grad_norm"] == pytest.approx(metrics(same_scale)[0]["grad_norm"])


def library_optimizer(name, parameters):
    import prodigyopt
    import schedulefree
    from transformers.optimization import Adafactor

    if name == "prodigy":
        return prodigyopt.Prodigy(parameters, weight_decay=0.01, use_bias_correction=True, safeguard_warmup=True)
    if name == "adafactor":
        return Adafactor(parameters, 1e-3, weight_decay=0.01, scale_parameter=False, relative_step=False)
    bitsandbytes = import_extra("bitsandbytes", "optimizers", "this test")
    kind = {"adamw8bit": bitsandbytes.optim.AdamW8bit, "schedulefree": schedulefree.AdamWScheduleFree}[name]
    return kind(parameters, lr=1e-3, weight_decay=0.01)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["adamw8bit", "adafactor", "prodigy", "schedulefree"])
def test_an_optimizer_steps_as_in_its_library_and_resumes_bit_for_bit(family_project, passes, name):
    project, lr = family_project("sd1"), 1 if name == "prodigy" else 1e-3
    average = ["ema={decay: 0.5, on_cpu: true}"] * (name != "schedulefree")
    settings = (*EVERY_STEP, "method=full", f"optimizer.name={name}", f"optimizer.lr={lr}", "train.max_grad_norm=0.5")
    project.train(*settings, *average)

    unet = stock(project.model).unet
    weights = {f"unet.{key}": parameter for key, parameter in unet.named_parameters()}
    start, optimizer = (
        {key: w.detach().clone() for key, w in weights.items()},
        library_optimizer(name, unet.parameters()),
    )
    getattr(optimizer, "train", int)()
    for _, batch in passes:
        errors = unet(batch.noisy, batch.timesteps, batch.inputs["text"]["sequence"]).sample - batch.target
        (errors.square().mean((1, 2, 3)).sum() / batch.micro_batch.step_samples).backward()
        if batch.micro_batch.is_last:
            torch.nn.utils.clip_grad_norm_(unet.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    # Gradients of about zero get steps of either sign.
    assert distance(saved(project.output, 3), weights) < 0.05 * distance(start, weights)
    if name == "schedulefree":
        trained_at = {key: weight.detach().clone() for key, weight in weights.items()}
        optimizer.eval()
        assert distance(saved(project.output, 3, "averaged"), weights) < 0.3 * distance(trained_at, weights)

    resumed = resumed_copy(project.output, 2)
    assert_identical_runs(project.train(*settings, *average, into=resumed), project.output, 3)
    assert distance(saved(resumed, 3, "averaged"), saved(project.output, 3, "averaged")) == 0
    with pytest.raises(trainer.UsageError, match=f"optimizer.name was {name}"):
        project.train("method=full")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "kind"),
    [("ddp", "dora"), ("zero2", "lokr"), ("zero3", "lokr"), ("fsdp2", "lora")],
)
def test_with_all_recipes_two_ranks_match_one_and_resume_bit_for_bit(project, strategy, kind):
    for file in project.photos.glob("*.png"):
        image = Image.open(file)
        image.putalpha(image.getchannel("R"))
        image.save(file)
    settings = (
        *EVERY_STEP,
        "report.html=false",
        "model.prediction_type=v_prediction",
        "model.zero_terminal_snr=true",
        "model.max_tokens=150",
        "captions={dropout: 0.3, trigger: sks, shuffle_tags: true, tag_dropout: 0.2, variants: 2}",
        "data.flip=true",
        "data.crops=2",
        "data.extra_resolutions=[24]",
        "data.sources.0.mask=alpha",
        "data.sources.0.weight=0.5",
        f"lora={{kind: {kind}, rank: 8, rank_stabilised: true, ranks: {{to_q: 2}}}}",
        *["lora.text_encoder=true", "optimizer.text_encoder_lr=5e-4", "optimizer.lora_plus=4"] * (kind != "lokr"),
        "timesteps={range: [0.1, 0.95], distribution: cosmap}",
        "loss={kind: huber, min_snr_gamma: 5, noise_offset: 0.1}",
        "ema.decay=0.9",
    )
    callbacks = (
        "validation={split: 0.1, levels: 3, every: 2}",
        "sample={prompts: [a dog], steps: 2, every: 2}",
        "export.every=2",
    )
    settings += callbacks
    alone, two, resumed = project.train(*settings), project.folder / "two", project.folder / "resumed"
    command = sets(*settings, f"distributed.strategy={strategy}")
    again = (AND, "run", "--config", project.file, *command)
    earlier = (*again, *sets(f"output_dir={resumed}", "train.steps=2"))
    run_ranks(
        project.file, *command, *sets(f"output_dir={two}"), *earlier, *again, *sets(f"output_dir={resumed}"), ranks=2
    )
    assert_same_training(two, alone, 3)
    assert_identical_runs(two, resumed, 3)
    first, second, third = (saved(output, 3, "averaged") for output in (alone, two, resumed))
    assert distance(first, second) < 1e-2 * distance(first, saved(alone, 3))
    assert distance(second, third) == 0

    # The resumed run has evaluated step 2 as its last, and the other in passing. Neither has left a trace.
    losses = [[line["loss"] for line in metrics(output, "validation.jsonl")] for output in (alone, two, resumed)]
    assert losses[1] == losses[2] == pytest.approx(losses[0], rel=1e-4) and len(losses[0]) == 3
    for step in (0, 2, 3):
        first, second, third = (pixels(o / f"samples/step-{step}/0001-a-dog-0.png") for o in (alone, two, resumed))
        assert (first - second).abs().max() < 1.5 / 255 and torch.equal(second, third)
    snapshots = (load_file(output / "export/step-2/pytorch_lora_weights.safetensors") for output in (alone, two))
    torch.testing.assert_close(*snapshots, rtol=0, atol=1e-3)


def test_a_skipped_step_leaves_the_ema_alone(project):
    run_ranks(project.file, *sets(*EVERY_STEP, "ema.decay=0.9", "train.steps=4"), fault="poison_step:0:3")
    assert distance(saved(project.output, 3, "averaged"), saved(project.output, 2, "averaged")) == 0
    assert distance(saved(project.output, 4, "averaged"), saved(project.output, 2, "averaged")) > 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("optimizer.name=prodigy", "set lr to 1"),
        ("optimizer.name=schedulefree", "schedule `constant`"),
        ("optimizer.name=adafactor distributed.strategy=zero2", "other than adamw needs the strategy ddp"),
        ("ema.on_cpu=true distributed.strategy=fsdp2", "ema.on_cpu"),
        ("optimizer.name=schedulefree optimizer.schedule=constant ema.decay=0.9", "average already"),
        ("optimizer.lora_plus=4 method=full", "needs method lora"),
        ("model.zero_terminal_snr=true model.prediction_type=epsilon", "v_prediction"),
        ("timesteps.range=[0.5,0.2]", "timesteps.range should go from a lower"),
    ],
)
def test_what_cannot_work_together_is_refused_when_the_config_is_read(project, settings, words):
    with pytest.raises(trainer.UsageError, match=words):
        project.config(*settings.split())
