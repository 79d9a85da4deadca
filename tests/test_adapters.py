"""DoRA, LoKr, LoHa, dropout and the text encoders' LoRA: what was trained is what other programs load."""

import copy
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import trainer
from tests.models import stock
from tests.processes import run_ranks
from tests.projects import (
    assert_identical_runs,
    assert_same_training,
    distance,
    metrics,
    pixels,
    rarely,
    resumed_copy,
    saved,
    sets,
)
from tests.test_exports import short_captions
from trainer.families import open_family
from trainer.methods.lora.layers import denoiser_layers

FAST = ("train.steps=2", "train.global_batch_size=2", "optimizer={lr: 0.02}", "checkpoint.every=1")
TEXT = ("lora.text_encoder=true", "optimizer.text_encoder_lr=0.05")
OURS, COMFY = "pytorch_lora_weights.safetensors", "lora.comfy.safetensors"
PROMPT = "a photo of a dog"
SAMPLE = f"sample={{prompts: [{PROMPT}], steps: 2, every: 2}}"
SWAPPED = {
    "flux1-dev": ["norm_out.linear"],
    "sd3": ["norm_out.linear", "transformer_blocks.1.norm1_context.linear"],
}
"""The layers whose halves ComfyUI has in the other order."""


@pytest.fixture(scope="module")
def first_loss_of_a_plain_lora(family_project):
    @cache
    def first_loss(name):
        output = family_project(name).train(*FAST, *short_captions(name), "train.steps=1")
        return metrics(output)[0]["loss"]

    return first_loss


def swap(rows):
    return torch.cat(rows.chunk(2)[::-1])


def as_comfy_patches(weight, patch, is_swapped):
    """The arithmetic of ComfyUI's loader, on the tensors of one layer. It swaps the update, and not a DoRA's scale."""
    if is_swapped:
        ups = {name: swap(tensor) for name, tensor in patch.items() if name == "lora_B.weight"}
        return swap(as_comfy_patches(swap(weight), patch | ups, is_swapped=False))
    if "hada_w1_a" in patch:
        first, second = (patch[f"hada_w{n}_a"] @ patch[f"hada_w{n}_b"] for n in (1, 2))
        return weight + (first * second).view_as(weight)
    if "lokr_w1" in patch:
        second = patch["lokr_w2"] if "lokr_w2" in patch else patch["lokr_w2_a"] @ patch["lokr_w2_b"]
        return weight + torch.kron(patch["lokr_w1"][(..., *[None] * (second.ndim - 2))], second).view_as(weight)
    down, up = (patch.get(f"lora_{a}.weight", patch.get(f"lora_{b}.weight")) for a, b in (("A", "down"), ("B", "up")))
    lengths = weight.flatten(1).norm(dim=1).view(patch["dora_scale"].shape)
    return (weight + (up.flatten(1) @ down.flatten(1)).view_as(weight)) * patch["dora_scale"] / lengths


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "kind", "lora"),
    [
        ("sd1", "dora", "targets: [to_q, to_out.0, conv1]"),
        ("sd1", "lokr", "factor: 3, targets: [to_q, to_k, conv1, conv2], ranks: {to_q: 99, conv2: 99}"),
        ("flux1-dev", "dora", "targets: ['*']"),
        rarely("sd3", "dora", "targets: ['*']"),
        ("flux1-dev", "lokr", ""),
        ("sd1", "loha", "targets: [to_q, to_out.0, conv1], ranks: {to_q: 3}"),
        rarely("flux2-dev", "loha", ""),
        *(
            rarely(name, kind, "")
            for name in ("flux2-dev", "z-image", "qwen-image", "sd3")
            for kind in ("dora", "lokr")
            if (name, kind) != ("sd3", "dora")
        ),
    ],
)
def test_other_adapters_load_and_merge_as_they_were_trained(
    family_project, first_loss_of_a_plain_lora, passes, name, kind, lora
):
    project = family_project(name)
    project.set(*short_captions(name))
    settings = (*FAST, f"lora={{kind: {kind}, rank: 2, alpha: 3, {lora}}}", "export.merged=true", SAMPLE)
    export = project.train(*settings) / "export"
    family, (trained, batch) = open_family(project.config()), passes[-1]

    def answer(denoiser):
        return family.denoise({family.denoiser: denoiser}, batch.noisy, batch.timesteps, batch.inputs).detach()

    pipeline = stock(project.model)
    base = copy.deepcopy(denoiser := getattr(pipeline, family.denoiser))
    if kind == "lokr":
        denoiser.load_lora_adapter(export, weight_name=OURS, prefix=family.denoiser)
    else:
        pipeline.load_lora_weights(export, weight_name=OURS)
    merged = getattr(stock(export / "pipeline"), family.denoiser)
    for other in (denoiser, merged):
        assert (answer(other) - answer(trained)).norm() < 1e-3 * (answer(base) - answer(trained)).norm()

    comfy, checked = load_file(export / COMFY), 0
    for layer in denoiser_layers(family):
        keys = (f"lora_unet_{layer.replace('.', '_')}.", f"transformer.{layer}.", f"diffusion_model.{layer}.")
        if patch := {n.removeprefix(key): t for key in keys for n, t in comfy.items() if n.startswith(key)}:
            patched = as_comfy_patches(base.get_submodule(layer).weight, patch, layer in SWAPPED.get(name, ()))
            torch.testing.assert_close(patched, merged.get_submodule(layer).weight)
            checked += len(patch)
    assert checked == len(comfy) or (name == "flux2-dev" and checked)  # whose other layers have the original's names

    (image,) = trainer.sample(project.config(*settings), checkpoint=2, out=project.folder / "after").images
    assert (pixels(image.file) - pixels(next(project.output.glob("samples/step-2/*")))).abs().max() < 1.5 / 255
    assert metrics(project.output)[0]["loss"] == pytest.approx(first_loss_of_a_plain_lora(name), rel=1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "kind"), [("sd1", "lora"), ("sdxl", "lora"), rarely("sdxl", "dora")])
def test_the_text_encoders_train_at_their_rate_and_load_from_every_export(family_project, passes, name, kind):
    project = family_project(name)
    settings = (*FAST, *TEXT, SAMPLE, f"lora.kind={kind}", "optimizer.eps=1e-16", "captions.dropout=0.2")
    export = project.train(*settings, "export={merged: true, single_file: true}") / "export"
    for part, rate in (("unet.", 0.02), ("text_encoder.", 0.05), *[("text_encoder_2.", 0.05)] * (name == "sdxl")):
        ups = [up for key, up in saved(project.output, 1).items() if key.startswith(part) and "lora_B" in key]
        assert [up.abs().max().item() for up in ups] == pytest.approx([rate] * len(ups), rel=1e-3) and ups

    def generated(pipeline):
        noise = torch.Generator().manual_seed(0)
        return torch.tensor(
            pipeline(PROMPT, height=32, width=32, num_inference_steps=2, generator=noise, output_type="np")[0][0]
        )

    def loaded(source, **options):
        (pipeline := stock(project.model)).load_lora_weights(source, **options)
        return pipeline

    during = project.output / "samples/step-2/0001-a-photo-of-a-dog-0.png"
    expected = pixels(during)
    files = [OURS, COMFY] if kind == "lora" else [OURS]
    for pipeline in (*(loaded(export, weight_name=file) for file in files), stock(export / "pipeline")):
        assert (generated(pipeline) - expected).abs().max() < 1 / 255
    without = loaded({key: tensor for key, tensor in load_file(export / OURS).items() if key.startswith("unet")})
    assert (generated(without) - expected).abs().max() > 4 / 255
    for checkpoint in (None, *[str(export / COMFY)] * (kind == "lora")):
        (image,) = trainer.sample(project.config(*settings), checkpoint=checkpoint, out=project.folder / "after").images
        assert (pixels(image.file) - expected).abs().max() < 1.5 / 255

    prefix = "lora_te1_" if name == "sdxl" else "lora_te_"
    assert f"{prefix}text_model_encoder_layers_0_mlp_fc1.lora_up.weight" in load_file(export / COMFY)
    (fc1,) = (
        t for key, t in load_file(export / "model.safetensors").items() if key.endswith("layers.0.mlp.fc1.weight")
    )
    assert torch.equal(fc1, stock(export / "pipeline").text_encoder.state_dict()["encoder.layers.0.mlp.fc1.weight"])


def test_trained_text_encoders_start_as_the_cached_ones_and_go_on_from_a_file(project):
    settings = (*FAST, "train.global_batch_size=4", "captions.dropout=0.5", "model.max_tokens=150")
    frozen, trained = project.train(*settings, into="frozen"), project.train(*settings, *TEXT)
    assert metrics(trained)[0]["loss"] == pytest.approx(metrics(frozen)[0]["loss"], rel=1e-5)
    assert_identical_runs(trained, project.train(*settings, *TEXT, "cache.captions=false", into="uncached"), 2)

    start = (f"lora.init_from={trained / 'export' / COMFY}", "lora.text_encoder=true", "optimizer.lr=1e-12")
    again = project.train(*settings, *start, "train.steps=1", into="again")
    assert distance(saved(again, 1), saved(trained, 2)) < 1e-5
    with pytest.raises(trainer.UsageError, match=r"lora\.text_encoder was True"):
        project.train(*settings)


def test_clip_skip_reads_an_earlier_layer_and_leaves_the_later_ones_alone(family_project):
    project, settings = family_project("sd1"), ("model.clip_skip=2", "cache.name=skip")
    project.train(*FAST, *TEXT, *settings)
    pipeline, (caption, sample) = stock(project.model), project.samples(*settings)["00.jpg"]
    del pipeline.text_encoder.encoder.layers[-1]
    torch.testing.assert_close(
        sample.inputs["text"]["sequence"], pipeline.encode_prompt(caption, "cpu", 1, False)[0][0]
    )
    layers = {int(key.split(".")[3]) for key in saved(project.output, 1) if key.startswith("text_encoder")}
    assert layers == set(range(pipeline.text_encoder.config.num_hidden_layers - 1))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("sdxl", "model.clip_skip=2", "for SD 1.5 and 2.x"),
        ("flux1-dev", "lora.text_encoder=true", "for SD and SDXL"),
        ("sd1", "lora.kind=lokr lora.text_encoder=true", "cannot load a LoKr"),
        ("sd1", "lora.kind=lokr optimizer.lora_plus=4", "no up matrices"),
        ("sd1", "lora.kind=dora lora.init_from=x.safetensors", "for the kind lora"),
        ("sd1", "lora.kind=dora train.compile=true", "train.compile is for .*, not dora"),
        ("sd1", "lora.factor=4", "for the kind lokr"),
        ("sd1", "optimizer.text_encoder_lr=0.1", r"needs lora\.text_encoder"),
        ("sd1", "lora.text_encoder=true method=full", "needs method lora"),
    ],
)
def test_adapters_that_cannot_work_are_refused_before_any_training(family_project, name, settings, words):
    project = family_project(name)
    with pytest.raises(trainer.UsageError, match=words):
        project.train(*settings.split())
    assert not (project.output / "config.yaml").exists()


DROPOUT = ("lora.dropout=0.3", "optimizer={lr: 0.01, schedule: cosine, min_lr: 0.002, restarts: 1, eps: 1e-4}")


def test_dropout_and_a_restarting_schedule_resume_exactly(project):
    settings = (*DROPOUT, "validation={split: 0.1, levels: 1}", "lora.text_encoder=true", "train.global_batch_size=4")
    whole = project.train(*settings)
    assert [line["lr"] for line in metrics(whole)] == pytest.approx([0.01, 0.008, 0.004] * 2)
    resumed = project.train(*settings, "train.gradient_checkpointing=true", into=resumed_copy(whole, 2).name)
    assert_identical_runs(resumed, whole, 6)
    plain = project.train(*settings, "lora.dropout=0", "train.steps=2", "optimizer.restarts=0", into="plain")
    assert metrics(plain)[0]["loss"] == pytest.approx(metrics(whole)[0]["loss"])  # the adapters start at zero
    assert metrics(plain)[0]["grad_norm"] != pytest.approx(metrics(whole)[0]["grad_norm"], rel=0.01)
    again = project.train(*settings, f"lora.init_from={whole}/export", "lora.dropout=0", "train.steps=1", into="again")
    losses = metrics(again, "validation.jsonl")[0]["loss"], metrics(whole, "validation.jsonl")[-1]["loss"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)  # validation drops nothing


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "settings"), [("fsdp2", DROPOUT), ("zero3", ["lora.kind=loha"]), ("fsdp2", ["lora.kind=loha"])]
)
def test_two_ranks_drop_the_same_values_and_train_the_same_loha(project, strategy, settings):
    project.set("train.steps=4", "train.global_batch_size=6", "lora.targets=[to_q, to_v, to_out.0]")
    run_ranks(project.file, *sets(*settings, f"distributed.strategy={strategy}"), ranks=2)
    assert_same_training(project.output, project.train(*settings, into="alone"), 4)
