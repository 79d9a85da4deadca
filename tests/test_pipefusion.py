"""`sample.parallel: pipefusion`."""

import json
import re

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb

import trainer
from tests.faults import AND
from tests.models import stock
from tests.processes import started_ranks
from tests.projects import assert_same_sample, edit_weights, pixels, rarely, sets

STEPS, TEXT = 4, 8
SETTINGS = (
    f"sample.steps={STEPS}",
    "sample.height=40",
    "sample.width=56",
    f"model.max_tokens={TEXT}",
    "cache.name=eight",
)
PIPEFUSION = (*SETTINGS, "sample.parallel=pipefusion", "sample.prompts=[a dog, a photo]")
TOKENS = 35


class Remembering:
    """An attention processor that keeps the last keys and values of every token."""

    def __init__(self):
        self.memory = {}

    def __call__(
        self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None, tokens=()
    ):
        def project(states, *layers):
            return [layer(states).unflatten(-1, (attn.heads, -1)) for layer in layers]

        q, k, v = project(hidden_states, attn.to_q, attn.to_k, attn.to_v)
        q, k = attn.norm_q(q), attn.norm_k(k)
        if encoder_hidden_states is not None:
            tq, tk, tv = project(encoder_hidden_states, attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
            q, k, v = (torch.cat(pair, 1) for pair in ((attn.norm_added_q(tq), q), (attn.norm_added_k(tk), k), (tv, v)))
        q, k = (apply_rotary_emb(rows, image_rotary_emb, sequence_dim=1) for rows in (q, k))
        self.memory |= {token: (k[:, row], v[:, row]) for row, token in enumerate([*range(-TEXT, 0), *tokens])}
        k, v = (torch.stack(rows, 2) for rows in zip(*self.memory.values(), strict=True))
        out = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), k, v).transpose(1, 2).flatten(2)
        return out if encoder_hidden_states is None else (attn.to_out[0](out[:, TEXT:]), attn.to_add_out(out[:, :TEXT]))


def reference(project, file, patches):
    """The stock pipeline, whose denoiser takes the patches in turn after its first step."""
    pipeline = stock(project.model)
    pipeline.load_lora_weights(project.output / "export", weight_name="pytorch_lora_weights.safetensors")
    denoiser, forward, calls = pipeline.transformer, pipeline.transformer.forward, []

    def in_patches(hidden_states, img_ids, **arguments):
        parts, outputs = patches if calls else 1, []
        calls.append(parts)
        for part in range(parts):
            own = list(range(TOKENS * part // parts, TOKENS * (part + 1) // parts))
            arguments["joint_attention_kwargs"] = {"tokens": own}
            outputs += forward(hidden_states=hidden_states[:, own], img_ids=img_ids[own], **arguments)
        return (torch.cat(outputs, 1),)

    if patches:
        denoiser.set_attn_processor({name: Remembering() for name in denoiser.attn_processors})
        denoiser.forward = in_patches
    size = {"height": 40, "width": 56, "max_sequence_length": TEXT, "num_inference_steps": STEPS}
    pipeline("a photo", generator=torch.Generator().manual_seed(0), **size).images[0].save(file)
    return file


@pytest.fixture(scope="module")
def trained(family_project):
    """With a LoRA, and with attention that matters, so that stale keys and values show in the image."""
    project = family_project("flux1-dev")
    project.model, override = project.own_model()

    def strengthen(tensors):
        for name, tensor in tensors.items():
            tensor.mul_(4 if re.search(r"to_v\.weight|norm_[qk]|norm1?\.linear", name) else 1)

    edit_weights(project.model / "transformer", strengthen)
    project.set(override, *SETTINGS).train("train.steps=1", "optimizer.warmup_steps=0", "optimizer.lr=0.02")
    return project


@pytest.fixture(scope="module")
def expected(trained):
    exact, stale = (reference(trained, trained.folder / f"{patches}.png", patches) for patches in (0, 4))
    assert (pixels(exact) - pixels(stale)).abs().max() > 10 / 255
    return {STEPS: exact, 1: stale}


def test_one_process_runs_the_same_algorithm(trained, expected):
    for warmup, file in expected.items():
        images = trainer.sample(trained.config(*PIPEFUSION, f"sample.warmup_steps={warmup}")).images
        assert_same_sample(images[1].file, file)


@pytest.mark.parametrize("ranks", [2, rarely(3)])
def test_stages_give_the_stock_image_after_warm_up_alone_and_else_one_processs(trained, expected, ranks, tmp_path):
    commands = []
    for warmup in expected:
        settings = sets(*PIPEFUSION, f"sample.warmup_steps={warmup}")
        commands += [AND, "sample", "--config", trained.file, "--out", tmp_path / str(warmup), *settings]
    faults = " ".join(f"report_stage:{rank}:0" for rank in range(ranks))
    with started_ranks(trained.file, "--phase", "check", *commands, ranks=ranks, fault=faults) as jobs:
        logs = [job.finish().log for job in jobs]
    for warmup, file in expected.items():
        assert_same_sample(next((tmp_path / str(warmup)).glob("0002-*")), file)
    held = [re.search(r"^blocks (\d) (\d)", log, re.MULTILINE).groups() for log in logs]
    assert held == {2: [("1", "0"), ("0", "2")], 3: [("1", "0"), ("0", "1"), ("0", "1")]}[ranks]
    a_step = [sum(map(int, re.findall(r"^sent (\d+)", log, re.MULTILINE)[-4:])) for log in logs]
    assert a_step == [(TOKENS + 4 * TEXT) * 32 * 4] * (ranks - 1) + [TOKENS * 16 * 4]


@pytest.mark.exhaustive
def test_ulysses_sends_what_the_docs_say(trained):
    settings = sets(*SETTINGS, "sample.width=64", "sample.parallel=ulysses", "sample.prompts=[a]")
    with started_ranks(trained.file, *settings, verb="sample", ranks=2, fault="report_exchanges:0:0") as jobs:
        log, _ = (job.finish().log for job in jobs)
    in_attention, joined = 4 * 3 * (40 + TEXT) * 32 * 4 // 4, 40 // 2 * 16 * 4
    assert sum(map(int, re.findall(r"^exchanged (\d+)", log, re.MULTILINE))) == STEPS * (in_attention + joined)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "culprits", "words"),
    [
        ("sleep_in_stage:1:3", [1], "made no progress for 5 s .* running its PipeFusion stage"),
        ("freeze_in_stage:1:3", [1], "went silent"),
        ("sleep_in_stage:0:3", [0], "made no progress"),
        ("drop_sends:1:1", [1, 2], "What rank 1 .* sent to rank 2 .* has not arrived in 5 s"),
        ("drop_sends:1:4", [1, 2], "suspect the link between them"),
    ],
)
def test_a_stage_or_a_link_that_stops_is_named_and_every_rank_ends(trained, tmp_path, fault, culprits, words):
    limits = ("distributed.timeout=5", "distributed.heartbeat_timeout=6", f"output_dir={tmp_path}")
    settings = [setting for setting in PIPEFUSION if not setting.startswith("cache.")]
    arguments = ("--checkpoint", "base", *sets(*settings, *limits))
    with started_ranks(trained.file, *arguments, verb="sample", ranks=3, fault=fault) as jobs:
        assert all(job.finish(status=None, deadline=120).status for job in jobs)
    assert [each["rank"] for each in json.loads((tmp_path / "incident.json").read_text())["culprits"]] == culprits
    assert re.search(words, " ".join(jobs[0].log.split()))


@pytest.mark.parametrize("name", ["qwen-image", "kontext", "flux1-dev-controlnet"])
def test_other_models_are_refused(family_project, name):
    with pytest.raises(trainer.UsageError, match=r"is for FLUX\.1 without references"):
        trainer.sample(family_project(name).config("sample.parallel=pipefusion"), ["a"], checkpoint="base")
