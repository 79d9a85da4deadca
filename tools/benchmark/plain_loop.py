"""The baseline: an eager LoRA loop on stock diffusers and peft, with its tensors already on the device."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
from torch import Tensor

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

Shapes = Mapping[str, Sequence[int]]
"""The shapes of one sample's `latent` and `text`."""


def main(model: str, shapes: Shapes, batch_size: int, precision: str, rank: int, targets: list[str]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = _DTYPES[precision]
    component = "unet" if Path(model, "unet").exists() else "transformer"
    _library, class_name = json.loads(Path(model, "model_index.json").read_text())[component]
    denoiser = getattr(diffusers, class_name).from_pretrained(model, subfolder=component, dtype=dtype)
    denoiser = with_lora(denoiser.to(device), rank, targets)
    trained = [parameter for parameter in denoiser.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer = torch.optim.AdamW(trained, lr=1e-4)
    loss = loss_of(denoiser, shapes, batch_size)
    while True:  # until the watcher has seen enough
        with torch.autocast(device, torch.bfloat16, enabled=dtype != torch.float32):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def with_lora(denoiser: Any, rank: int, targets: Sequence[str]) -> Any:
    settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets))
    return peft.inject_adapter_in_model(settings, denoiser.requires_grad_(False)).train()


def loss_of(denoiser: Any, shapes: Shapes, batch_size: int) -> Callable[[], Tensor]:
    """A function that computes the loss on random latents, with fresh noise in each call."""
    config = denoiser.config
    device = denoiser.device
    is_flux = isinstance(denoiser, diffusers.FluxTransformer2DModel)

    def random(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=device, dtype=denoiser.dtype)

    clean = random(*shapes["latent"])
    text = random(*shapes["text"])
    conditions: dict[str, Any] = {"encoder_hidden_states": text} if shapes["text"] else {}
    if is_flux:
        clean = clean.view(batch_size, -1, config.in_channels)
        conditions["txt_ids"] = text.new_zeros(text.shape[1], 3)
        conditions["img_ids"] = text.new_zeros(clean.shape[1], 3)
        conditions["pooled_projections"] = random(config.pooled_projection_dim)
        conditions["guidance"] = random()
    elif isinstance(denoiser, diffusers.UNet2DConditionModel):
        pooled = random(config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim)
        conditions["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": random(6)}
    one_for_each_sample = [batch_size] + [1] * (clean.ndim - 1)

    def loss() -> Tensor:
        noise = torch.randn_like(clean)
        noise_levels = torch.rand(batch_size, device=device)
        noisy = clean.lerp(noise, noise_levels.view(one_for_each_sample).to(clean.dtype))
        timestep = noise_levels if is_flux else noise_levels * 1000
        prediction = denoiser(noisy, timestep=timestep, **conditions).sample
        return torch.nn.functional.mse_loss(prediction.float(), noise.float())

    return loss


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
