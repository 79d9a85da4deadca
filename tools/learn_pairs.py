"""Shows that pairs are learnt: `python -m tools.learn_pairs FOLDER [kontext] [controlnet]`.

Each tiny model is trained twice, on true pairs and on shuffled references. The stock pipeline then samples its export
on shapes that it has not seen. The command fails unless 90% are right after true pairs, and under half after shuffled.
"""

import random
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

import trainer
from trainer.demo.model import build_tiny_sdxl, fit_vae
from trainer.demo.shapes import COLOURS, SHAPES, SIZE, Edit, Place, apply_edits, draw_shape, prompt

CASES = 100
TRAINING_PAIRS = 1000
LEAST_OVERLAP = 0.75
"""The intersection over union that a generated shape must have with the wanted one."""


def kontext(folder: Path, *, shuffled: bool) -> float:
    """The share of edits that have the colour that was asked for, and the reference's outline."""
    data = folder / "edits"
    output = folder / f"kontext-{'shuffled' if shuffled else 'true'}"
    settings = [f"output_dir={output}", f"model.path={folder}/kontext", f"cache.path={folder}/cache"]
    trainer.preprocess(trainer.load_config("demo-edit", [*settings, f"data.sources.0.path={data}"]))
    source = _shuffled(data, "*.before.png") if shuffled else data
    config = trainer.load_config("demo-edit", [*settings, f"data.sources.0.path={source}"])
    trainer.train(config)

    rng = random.Random(3)
    edits = [Edit.draw(rng) for _ in range(CASES)]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(output / "export/pipeline")
    return _share_right(apply_edits(pipeline, edits, config.model.max_tokens), [edit.after for edit in edits])


def controlnet(folder: Path, *, shuffled: bool) -> float:
    """The share of images that have the prompt's colour, in the condition's silhouette."""
    data = folder / "placed"
    model = folder / "sdxl"
    if not data.exists():
        _write_placed_shapes(data)
    if not model.exists():
        torch.manual_seed(0)
        untrained = build_tiny_sdxl([*COLOURS, *SHAPES])
        fit_vae(untrained.vae, Place.anywhere)
        untrained.save_pretrained(model)
    shared = ["demo=false", f"cache.path={folder}/cache", "train.compile=false", "train.log_every=200"]
    base = [f"output_dir={folder}/base", f"model.path={model}", f"data.sources.0.path={data}"]
    (base_model,) = trainer.train(trainer.load_config("demo", [*shared, *base])).exports  # without the conditions

    output = folder / f"controlnet-{'shuffled' if shuffled else 'true'}"
    source = f"data.sources.0={{path: {_shuffled(data, '*.control.png') if shuffled else data}, references: control}}"
    control = [f"output_dir={output}", f"model.path={base_model}", source, "method=controlnet", "optimizer.lr=1e-3"]
    (export,) = trainer.train(trainer.load_config("demo", [*shared, *control])).exports

    conditions, prompts, wanted = zip(*_placed_shapes(random.Random(3), CASES), strict=True)
    network = diffusers.ControlNetModel.from_pretrained(export)
    pipeline = diffusers.StableDiffusionXLControlNetPipeline.from_pretrained(base_model, controlnet=network)
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 20, "guidance_scale": 1, "generator": torch.Generator().manual_seed(0)}
    return _share_right(
        pipeline(list(prompts), image=list(conditions), height=SIZE, width=SIZE, **options).images, wanted
    )


def _placed_shapes(rng: random.Random, number: int) -> list[tuple[Image.Image, str, Image.Image]]:
    """Each shape's silhouette, its caption and its image."""
    subjects = [(rng.choice(list(COLOURS)), rng.choice(SHAPES)) for _ in range(number)]
    shapes = []
    for colour, shape in subjects:
        image = draw_shape(colour, shape, Place.anywhere(rng))
        silhouette = Image.fromarray(_covered(image)).convert("RGB")
        shapes.append((silhouette, prompt(colour, shape), image))
    return shapes


def _write_placed_shapes(folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, (condition, caption, image) in enumerate(_placed_shapes(random.Random(0), TRAINING_PAIRS)):
        condition.save(folder / f"{number:04}.control.png")
        image.save(folder / f"{number:04}.png")
        (folder / f"{number:04}.txt").write_text(caption)


def _shuffled(data: Path, pattern: str) -> Path:
    """A copy of the data in which each image has another's reference."""
    copy = data.with_name(f"{data.name}-shuffled")
    names = sorted(file.name for file in data.glob(pattern))
    shutil.copytree(data, copy, dirs_exist_ok=True)
    for name, other in zip(names, [*names[1:], names[0]], strict=True):
        shutil.copy(data / other, copy / name)
    return copy


def _covered(image: Image.Image) -> NDArray[np.bool_]:
    return np.asarray(image).min(axis=2) < 150  # halfway from white to any of the colours


def _share_right(images: Sequence[Image.Image], wanted: Sequence[Image.Image]) -> float:
    def colour(image: Image.Image) -> str:
        mean = np.asarray(image)[_covered(image)].mean(axis=0)
        return min(COLOURS, key=lambda name: np.linalg.norm(mean - COLOURS[name]).item())

    def is_right(image: Image.Image, target: Image.Image) -> bool:
        ours = _covered(image)
        theirs = _covered(target)
        return (ours & theirs).sum() >= LEAST_OVERLAP * (ours | theirs).sum() and colour(image) == colour(target)

    return sum(map(is_right, images, wanted)) / len(wanted)


def main(folder: Path, names: Sequence[str]) -> bool:
    trials: dict[str, Callable[..., float]] = {"kontext": kontext, "controlnet": controlnet}
    passed = True
    for name in names or trials:
        true, shuffled = (trials[name](folder, shuffled=shuffled) for shuffled in (False, True))
        print(f"{name}: {true:.0%} right after true pairs, {shuffled:.0%} after shuffled references", flush=True)
        passed &= true >= 0.9 and shuffled < 0.5
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]).resolve(), sys.argv[2:]) else 1)
