"""Shows that motion is learnt: `python -m tools.learn_motion FOLDER`.

The video demo is trained, and the stock pipeline samples its export. The command fails unless 90% of the shapes move as
prompted, and under half of the untrained model's do.
"""

import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
from PIL import Image

import trainer
from trainer.demo.motion import COLOURS, DIRECTIONS, DISTANCE, generate_clips, prompt
from trainer.demo.shapes import SIZE

SEEDS = 12


def share_moving_as_told(model: Path, max_tokens: int | None) -> float:
    cases = list(product(COLOURS, DIRECTIONS)) * SEEDS
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
    clips = generate_clips(pipeline, [prompt(*case) for case in cases], max_tokens)
    return sum(_moves(frames, direction) for frames, (_, direction) in zip(clips, cases, strict=True)) / len(cases)


def _moves(frames: Sequence[Image.Image], direction: str) -> bool:
    """Whether the shape's centre goes at least half the trained distance that way, and less than half as far across."""
    first, last = (np.argwhere(np.asarray(frames[at]).min(axis=2) < 150) for at in (0, -1))
    if not (len(first) and len(last)):
        return False
    down, right = (last.mean(0) - first.mean(0)) / SIZE
    x, y = DIRECTIONS[direction]
    along = right * x + down * y
    across = abs(right * y - down * x)
    return bool(along > DISTANCE / 2 and across < along / 2)


def main(folder: Path) -> bool:
    paths = [f"output_dir={folder}/run", f"model.path={folder}/wan", f"data.sources.0.path={folder}/moving"]
    config = trainer.load_config("demo-video", paths)
    trainer.train(config)
    trained = share_moving_as_told(folder / "run/export/pipeline", config.model.max_tokens)
    untrained = share_moving_as_told(folder / "wan", config.model.max_tokens)
    print(f"{trained:.0%} move as prompted after training, and {untrained:.0%} before")
    return trained >= 0.9 and untrained < 0.5


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]).resolve()) else 1)
