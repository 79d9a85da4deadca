"""Tokens that skip the middle blocks in training."""

import inspect

import numpy as np
import pytest
import torch

from tests.processes import run_ranks
from tests.projects import assert_identical_runs, assert_same_training, metrics, rarely, resumed_copy, sets
from trainer import UsageError
from trainer.commands.plan import forecast
from trainer.families import open_family
from trainer.model.token_routing import TokenRouter, draw_route

SHORT = ("train.steps=3", "train.global_batch_size=4", "checkpoint.every=1", "optimizer.eps=1e-4")
ROUTED = ("train.token_routing=0.5", "train.token_routing_margins=[1, 0]")
NO_MARGINS = "train.token_routing_margins=[0, 0]"
FAMILIES = ["flux1-dev", "flux2-klein", "sd3", "z-image", "qwen-image", "wan21"]
EDITORS = ["kontext", "klein-edit", "qwen-edit-2511", "wan5b-i2v", "wan21-i2v"]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", [*FAMILIES, *map(rarely, EDITORS)])
def test_routing_equals_the_stock_blocks_with_the_skipped_tokens_hidden_and_left_unchanged(family_project, seams, name):
    """The reference cuts no rotary table: it masks whole-length attention, and undoes those tokens' updates."""
    project, seen = family_project(name), []
    seams.on_batch(lambda _, batch: seen.append(batch))
    project.train("train.steps=1", "train.global_batch_size=2", "train.token_routing=0.5", NO_MARGINS)
    config, batch = project.config("train.token_routing=0.5", NO_MARGINS), seen[0]
    family = open_family(config)

    def predict(denoiser):
        return family.denoise({family.denoiser: denoiser}, batch.noisy, batch.timesteps, batch.inputs)

    router = TokenRouter(config.train, family, denoiser := family.components.load(family.denoiser))
    plain = predict(denoiser)
    router.attach()
    router.follow(batch.noisy, batch.inputs)
    routed = predict(denoiser)
    with torch.no_grad():
        assert torch.equal(predict(denoiser), plain)

    tokens = batch.noisy[0, 0].numel() // 4
    skipped = torch.tensor(sorted(set(range(tokens)) - set(batch.inputs["route"]["kept"].tolist())))
    assert len(skipped) == tokens // 2
    images = tokens + sum(latents[0, 0].numel() // 4 for latents in batch.inputs.get("reference", {}).values())
    hide(reference := family.components.load(family.denoiser), family, seams, skipped, images)
    torch.testing.assert_close(routed, predict(reference), rtol=1e-4, atol=1e-5)
    assert (routed - plain).abs().max() > 1e-3


def hide(denoiser, family, seams, skipped, images):
    def places(length):
        return skipped + (0 if family.name in ("sd3", "z-image") else length - images)

    def attend(original, query, key, value, attn_mask=None, **options):
        if inside and query.shape[2] == key.shape[2]:
            is_seen = torch.ones(1, 1, 1, key.shape[2], dtype=torch.bool).index_fill(3, places(key.shape[2]), False)
            attn_mask = is_seen if attn_mask is None else is_seen & attn_mask
        return original(query, key, value, attn_mask, **options)

    def undo(block, args, kwargs, output):
        inside.clear()
        before = next(iter(inspect.signature(block.forward).bind(*args, **kwargs).arguments.values()))
        after = output[-1] if isinstance(output, tuple) else output
        after[:, places(after.shape[1])] = before[:, places(after.shape[1])]

    inside = []
    seams.wrap(torch.nn.functional, "scaled_dot_product_attention", attend)
    for block in (block for name in family.routing.blocks for block in getattr(denoiser, name)):
        block.register_forward_pre_hook(lambda *_: inside.append(True))
        block.register_forward_hook(undo, with_kwargs=True)


def test_a_routed_run_resumes_exactly_agrees_across_ranks_and_validates_the_whole_model(family_project):
    project = family_project("flux1-dev").set(*SHORT, "validation={split: 0.1, levels: 1}")
    routed = project.train(*ROUTED)
    assert_identical_runs(routed, project.train(*ROUTED, into=resumed_copy(routed, 1).name), 3)
    sharded = ("distributed.strategy=fsdp2", "train.gradient_checkpointing=true", f"output_dir={project.folder}/two")
    run_ranks(project.file, *sets(*ROUTED, *sharded), ranks=2)
    assert_same_training(project.folder / "two", routed, 3)

    plain = project.train("train.steps=1", into="plain")
    assert metrics(plain, "validation.jsonl")[0]["loss"] == metrics(routed, "validation.jsonl")[0]["loss"]
    assert metrics(plain)[0]["loss"] != metrics(routed)[0]["loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", ["distributed.strategy=zero3", "train.compile=true distributed.strategy=fsdp2"])
def test_routing_works_under_zero3_and_compiled(family_project, settings):
    project = family_project("flux1-dev").set(*SHORT, *ROUTED, "data.max_aspect_ratio=1", "cache.name=square")
    project.set(*["train.quantise=int8"] * ("compile" in settings))
    faults = (f"{name}:{rank}:0" for name in ("skip_code_generation", "forbid_recompiling") for rank in (0, 1))
    run_ranks(project.file, *sets(*settings.split()), ranks=2, fault=" ".join(faults) * ("compile" in settings))
    assert_same_training(project.output, project.train(into="alone"), 3)


def test_every_token_is_as_likely_to_be_kept():
    routes = [draw_route((4, 6, 10), 0.7, np.random.default_rng(seed))["kept"] for seed in range(2000)]
    assert {len(set(kept.tolist())) for kept in routes} == {5}
    assert (torch.cat(routes).bincount() / 2000).tolist() == pytest.approx([1 / 3] * 15, abs=0.04)


def test_plan_counts_the_shorter_sequences(family_project):
    project = family_project("flux1-dev").set("data.resolution=128", "model.max_tokens=8", NO_MARGINS)
    plain, routed = (forecast(project.config(f"train.token_routing={s}"), 1).memory.activation_bytes for s in (0, 0.5))
    assert 0.5 < routed / plain < 0.6


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("sdxl", (), "is for SD3, .* not sdxl"),
        ("flux1-dev", (), "leaves none of the model's 3 blocks"),
        ("flux1-dev", ("distributed.context_parallel=2",), "does not work together"),
    ],
)
def test_what_cannot_be_routed_is_refused_before_any_encoding(family_project, name, settings, words):
    project = family_project(name)
    with pytest.raises(UsageError, match=words):
        project.train("train.token_routing=0.5", "cache.path=", *settings)
    assert not (project.output / "cache").exists()
