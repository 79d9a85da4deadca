"""Measure how much of a LoRA's effect on the model's output survives a merge into bf16 weights.

    python -m tools.merge_rounding PHOTOS

It trains the shipped DDPM config briefly. The base is first rounded to bf16, as most large models are published.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

import trainer
from trainer.export.selection import load_selection, select_checkpoint
from trainer.families import open_family
from trainer.families.inputs.latents import to_pixels
from trainer.methods.lora.maths import round_merged

_STEPS = 30
_UPDATE_SIZES = (0.001, 0.003, 0.03)  # relative to the norm of the adapted weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as output:
        settings = [f"output_dir={output}", f"data.sources.0.path={photos}", f"train.steps={_STEPS}", "sample.every="]
        config = trainer.load_config("ddpm", settings)
        trainer.train(config)
        family = open_family(config)
        lora = load_selection(config, family, select_checkpoint(config, None)).lora
    model = family.components.load(family.denoiser, torch.bfloat16).float().requires_grad_(False)
    base = {layer: model.get_submodule(layer).weight.clone() for layer in lora}
    update = {layer: lora[layer].added_to(weight) - weight for layer, weight in base.items()}
    noisy, timesteps = _noisy_photos(photos)

    def predict(weights: dict[str, Tensor]) -> Tensor:
        for layer, weight in weights.items():
            model.get_submodule(layer).weight.copy_(weight)
        return model(noisy, timesteps).sample.flatten().double()

    untrained = predict(base)
    for size in _UPDATE_SIZES:
        strength = size * _norm(base) / _norm(update)
        merged = {layer: base[layer] + strength * update[layer] for layer in lora}
        wanted = predict(merged) - untrained
        roundings = {
            "nearest": {layer: weight.bfloat16() for layer, weight in merged.items()},
            "unbiased": {layer: round_merged(weight, torch.bfloat16, layer) for layer, weight in merged.items()},
        }
        for name, weights in roundings.items():
            effect = predict(weights) - untrained
            kept = effect @ wanted / (wanted @ wanted)
            error = (effect - wanted).norm() / wanted.norm()
            print(f"update {size:.1%}, {name}: {kept:.1%} of the effect is kept, with an error of {error:.1%}")


def _noisy_photos(folder: Path) -> tuple[Tensor, Tensor]:
    """Each photo at its own noise level, by DDPM's linear schedule, and those timesteps."""
    files = sorted(file for file in folder.iterdir() if file.suffix in (".jpg", ".png"))
    clean = to_pixels([Image.open(file).convert("RGB").resize((32, 32)) for file in files])
    timesteps = torch.linspace(50, 800, len(files)).long()
    signal = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[timesteps].view(-1, 1, 1, 1)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return signal.sqrt() * clean + (1 - signal).sqrt() * noise, timesteps


def _norm(weights: dict[str, Tensor]) -> Tensor:
    return torch.cat([weight.flatten() for weight in weights.values()]).norm()


if __name__ == "__main__":
    main()
