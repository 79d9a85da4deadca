"""The real models' shapes, without their weights."""

import json

import pytest
import torch

import trainer
from tests.processes import ROOT
from tests.projects import rarely
from tools.benchmark.models import SDXL_UNET
from trainer.data.buckets import View
from trainer.families import open_family
from trainer.training.adapters import choose_adapters
from trainer.training.batches import Batch, compute_loss
from trainer.training.losses import measure_of
from trainer.training.networks import Networks

KLEIN = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
SD35 = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 384}

# By shipped config: a tiny model of its family, where the denoiser differs from diffusers' defaults, and its size.
REAL = {
    "flux1": ("flux1-dev", {"guidance_embeds": True}, 11.90e9),
    "flux1-schnell": ("flux1-schnell", {}, 11.89e9),
    "flux2": ("flux2-dev", {}, 32.22e9),
    "flux2-klein": ("flux2-klein", KLEIN | {"guidance_embeds": False}, 3.88e9),
    "qwen-image": ("qwen-image", {}, 20.43e9),
    "sd15": ("sd1", {"cross_attention_dim": 768, "sample_size": 64}, 0.86e9),
    "sd3": ("sd3", SD35 | {"qk_norm": "rms_norm", "dual_attention_layers": list(range(13))}, 2.24e9),
    "sdxl": ("sdxl", SDXL_UNET, 2.57e9),
    "z-image": ("z-image", {}, 6.15e9),
}
SLOW = ("flux1-schnell", "qwen-image", "sdxl")
LATENT_CHANNELS = {"flux2": 32, "flux2-klein": 32, "sd15": 4, "sdxl": 4}


def test_every_shipped_config_is_tried_here():
    others = {"demo", "demo-flux", "sdxl-full", "subject"}  # tiny, or of a model that is there already
    assert {file.stem for file in ROOT.glob("configs/*.yaml")} - set(REAL) == others


@pytest.mark.parametrize(
    ("name", "method"),
    [("flux2-klein", "full"), *((rarely if name in SLOW else pytest.param)(name, "lora") for name in REAL)],
)
def test_a_step_reaches_every_trained_weight_and_the_lora_every_block(family_project, name, method):
    tiny, settings, weights = REAL[name]
    model, override = family_project(tiny).own_model()
    config = trainer.load_config(name, [override, f"method={method}", "lora.targets="])
    family = open_family(config.model)
    (model / family.denoiser / "config.json").write_text(json.dumps(settings))
    family = open_family(config.model)

    with torch.device("meta"):
        denoiser = family.build_without_weights(family.denoiser)
        assert denoiser.num_parameters() == pytest.approx(weights, rel=0.005)
        Networks(family, config, choose_adapters(config, family, {}), lambda _: denoiser)
        side = config.data.resolution // 8
        latents = torch.empty(2, LATENT_CHANNELS.get(name, 16), side * 3 // 4, side * 5 // 4)
        text = family.stack_text([{key: torch.empty(shape) for key, shape in family.text_shapes().items()}] * 2)
        batch = Batch(
            None, latents, torch.zeros(2), latents, torch.zeros(2, len(View._fields)), torch.ones(2), latents, text
        )
    compute_loss(family, denoiser, batch, measure_of(config.loss)).sum().backward()

    assert [name for name, p in denoiser.named_parameters() if p.requires_grad and p.grad is None] == []
    blocks = family.repeated_blocks(denoiser)
    assert len(blocks) >= 16
    assert all(any(p.requires_grad for p in block.parameters()) for block in blocks)
    in_blocks = {p for block in blocks for p in block.parameters()}
    assert method == "full" or all(p in in_blocks for p in denoiser.parameters() if p.requires_grad)
