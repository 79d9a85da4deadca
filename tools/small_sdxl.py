"""A random SDXL with the real one's topology, narrow enough that its costs on a CPU are in the real proportions."""

from pathlib import Path

import diffusers
import torch

from trainer.demo.model import build_tiny_sdxl


def save_small_sdxl(folder: Path) -> Path:
    torch.manual_seed(0)
    pipeline = build_tiny_sdxl(words=["photo"])
    pipeline.vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 32, 48, 48),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        norm_num_groups=8,
    )
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(
        pipeline.unet.config,
        sample_size=32,
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=2,
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(1, 2, 4),
    )
    pipeline.save_pretrained(folder)
    return folder
