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
"""Those of one sample's `latent` and `text`."""


def main(model: str, shapes: Shapes, batch_size: int, precision: str, rank: int, targets: list[str]) -> None:
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", _DTYPES[precision]
    name = "unet" if Path(model, "unet").exists() else "transformer"
    kind = getattr(diffusers, json.loads(Path(model, "model_index.json").read_text())[name][1])
    denoiser = with_lora(kind.from_pretrained(model, subfolder=name, dtype=dtype).to(device), rank, targets)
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
    config, device, is_flux = denoiser.config, denoiser.device, isinstance(denoiser, diffusers.FluxTransformer2DModel)

    def random(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=device, dtype=denoiser.dtype)

    clean, text = random(*shapes["latent"]), random(*shapes["text"])
    given: dict[str, Any] = {"encoder_hidden_states": text} if shapes["text"] else {}
    if is_flux:
        clean = clean.view(batch_size, -1, config.in_channels)
        given |= {"txt_ids": text.new_zeros(text.shape[1], 3), "img_ids": text.new_zeros(clean.shape[1], 3)}
        given |= {"pooled_projections": random(config.pooled_projection_dim), "guidance": random()}
    elif isinstance(denoiser, diffusers.UNet2DConditionModel):
        pooled = random(config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim)
        given |= {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": random(6)}}

    def loss() -> Tensor:
        noise, noise_levels = torch.randn_like(clean), torch.rand(batch_size, device=device)
        noisy = clean.lerp(noise, noise_levels.view(-1, *[1] * (clean.ndim - 1)).to(clean.dtype))
        timestep = noise_levels if is_flux else noise_levels * 1000
        prediction = denoiser(noisy, timestep=timestep, **given).sample
        return torch.nn.functional.mse_loss(prediction.float(), noise.float())

    return loss


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
