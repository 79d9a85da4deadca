"""The demo of a video model: a tiny Wan, and shapes that move left, right, up or down."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from trainer.base import activity
from trainer.data.videos import encode_mp4
from trainer.demo.model import build_t5, train_vae
from trainer.demo.shapes import SAMPLING, SHAPES, Place, as_grid, draw_shape

COLOURS = ("blue", "yellow")  # the VAE does not learn to tell more apart in so few steps
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
WORDS = (*COLOURS, *DIRECTIONS, "moves")
FRAMES = 9
FPS = 8
DISTANCE = 0.4
"""How far a shape moves, as a share of the image's side."""
_CLIPS = 400
_FRAMES_SHOWN = (0, 2, 3, 5, 6, 8)


def prompt(colour: str, direction: str) -> str:
    return f"{colour} moves {direction}"


def draw_clip(colour: str, direction: str, rng: random.Random) -> list[Image.Image]:
    shape = rng.choice(SHAPES)
    radius = rng.uniform(0.18, 0.22)
    x = 0.5 + rng.uniform(-0.08, 0.08)
    y = 0.5 + rng.uniform(-0.08, 0.08)
    right, down = DIRECTIONS[direction]
    offsets = (np.linspace(-0.5, 0.5, FRAMES) * DISTANCE).tolist()
    return [draw_shape(colour, shape, Place(radius, x + right * offset, y + down * offset)) for offset in offsets]


def write_clips(folder: Path) -> None:
    rng = random.Random(0)
    for number in range(_CLIPS):
        colour = rng.choice(COLOURS)
        direction = rng.choice(list(DIRECTIONS))
        (folder / f"{number:03}.mp4").write_bytes(encode_mp4(draw_clip(colour, direction, rng), FPS))
        (folder / f"{number:03}.txt").write_text(prompt(colour, direction))


def build_tiny_wan(words: Sequence[str], *, width: int = 64) -> Any:
    tokenizer, t5 = build_t5(words, encoder_class=transformers.UMT5EncoderModel)
    vae = diffusers.AutoencoderKLWan(
        base_dim=width // 4,
        z_dim=4,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        scale_factor_spatial=4,
        latents_mean=[0.5, -1, 0, 2],
        latents_std=[2, 0.5, 1, 3],
    )
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=width // 16,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        text_dim=t5.config.d_model,
        freq_dim=32,
        ffn_dim=2 * width,
        num_layers=2,
        rope_max_seq_len=64,
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return diffusers.WanPipeline(tokenizer, t5, vae, scheduler, transformer)


def fit_clip_vae(vae: Any) -> None:
    """Train the VAE to reconstruct clips, and record its latents' statistics, as a real VAE's config has them."""
    rng = random.Random(1)

    def clips(number: int) -> torch.Tensor:
        drawn = [draw_clip(rng.choice(COLOURS), rng.choice(list(DIRECTIONS)), rng) for _ in range(number)]
        return torch.from_numpy(np.array(drawn)).permute(0, 4, 1, 2, 3) / 127.5 - 1

    def decode(latents: torch.Tensor) -> torch.Tensor:
        """The decoder's pixels before the VAE clamps them, which would leave white ones without a gradient."""
        parts: list[torch.Tensor] = []
        with vae.decoder.register_forward_hook(lambda _, __, part: parts.append(part)):
            vae.decode(latents)
        return torch.cat(parts, dim=2)

    by_channel = train_vae(vae, clips, batch_size=2, decode=decode).transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=by_channel.mean(1).tolist(), latents_std=by_channel.std(1).tolist())


def generate_clips(pipeline: Any, prompts: Sequence[str], max_tokens: int | None) -> list[list[Image.Image]]:
    pipeline.set_progress_bar_config(disable=True)
    with activity.phase("sampling"):
        return pipeline(
            list(prompts),
            generator=torch.Generator().manual_seed(0),
            num_frames=FRAMES,
            max_sequence_length=max_tokens or 512,
            output_type="pil",
            **SAMPLING,
        ).frames


def generate_motion_grid(pipeline: Any, max_tokens: int | None) -> bytes:
    """A PNG with a row for each direction, which shows some frames of a generated clip."""
    prompts = [prompt(colour, direction) for colour, direction in zip(COLOURS * 2, DIRECTIONS, strict=True)]
    labels = []
    images = []
    for text, frames in zip(prompts, generate_clips(pipeline, prompts, max_tokens), strict=True):
        for number in _FRAMES_SHOWN:
            labels.append(text if number == 0 else f"frame {number + 1}")
            images.append(frames[number])
    return as_grid(labels, images)
