"""`python -m tools.benchmark PART`."""

import argparse
import platform
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tools.benchmark import models, photos
from tools.benchmark.parts import PARTS
from tools.benchmark.workload import Lora, Workload
from trainer.base.devices import release_memory
from trainer.families.models.ddpm import DDPMLora


class _Model(NamedTuple):
    save: Callable[[Path], Path]
    resolution: int
    batch_size: int
    text_tokens: int | None = None
    frames: int | None = None
    lora: Lora = Lora()


_MODELS = {
    "small-sdxl": _Model(models.save_small_sdxl, 256, 4),
    "small-flux1": _Model(models.save_small_flux1, 192, 4, 72),  # two image tokens to one of text, as at 512 px
    "small-wan": _Model(models.save_small_wan, 64, 2, 64, frames=17),
    "ddpm": _Model(models.save_ddpm, 32, 4, lora=Lora(4, DDPMLora.targets)),
    "sdxl": _Model(models.save_sdxl, 1024, 1),
    "flux1": _Model(models.save_flux1, 512, 1, 512),
}
_GPU_MINUTES = 7  # which leaves a minute for the profiling that follows


def main() -> None:
    began, on_gpu = psutil.Process().create_time(), torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m tools.benchmark")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", choices=_MODELS, default="sdxl" if on_gpu else "small-sdxl")
    parser.add_argument("--diffusers", type=Path, help="a checkout of diffusers, whose SDXL scripts then take part")
    parser.add_argument("--photos", type=Path, help="a folder with JPEG files, instead of synthetic ones")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--folder", type=Path, help="keeps the model and the caches for the next part")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16" if on_gpu else "fp32")
    parser.add_argument("--rounds", type=int, default=2 if on_gpu else 5)
    parser.add_argument("--steps", type=int, default=20, help="timed in each round, after a warm-up")
    parser.add_argument("--minutes", type=float, default=_GPU_MINUTES if on_gpu else 120, help="stop after this long")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a SteadyTune key")
    parser.add_argument(
        "--only", default="", metavar="WORD", help="run only the first candidate and those with this in their name"
    )
    options = parser.parse_args()

    save_model, resolution, batch_size, text_tokens, frames, lora = _MODELS[options.model]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch).resolve() / options.model
        if not (folder / "model").exists():
            shutil.move(save_model(folder / "unfinished"), folder / "model")
            release_memory()
        workload = Workload(
            folder,
            folder / "model",
            photos.write_clips(folder / "clips", options.images, frames)
            if frames
            else photos.write_photos(folder / "photos", options.photos, options.images),
            options.resolution or resolution,
            options.batch_size or batch_size,
            options.precision,
            options.steps,
            began + 60 * options.minutes,
            options.diffusers and options.diffusers.resolve(),
            options.set,
            not on_gpu and options.model not in ("sdxl", "flux1"),  # those would not fit in memory together
            options.only,
            text_tokens,
            frames,
            lora,
        )
        machine = (
            torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads of {platform.machine()}"
        )
        work = f"{options.model} at {workload.resolution} px, batches of {workload.batch_size}, {workload.precision}"
        print(f"{work}; {machine}, torch {torch.__version__}", flush=True)
        PARTS[options.part](workload, options.rounds)


if __name__ == "__main__":
    main()
