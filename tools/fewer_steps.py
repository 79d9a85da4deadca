"""How many steps `timesteps.sampling` saves: `python -m tools.fewer_steps CONFIG FOLDER [KEY=VALUE ...]`.

Each way of sampling trains with three `--seeds`. The loss at fixed timesteps and noise is taken on the training images
and, if the config holds any out, on those. The result is the step at which a run reaches the last loss of `random`.
"""

import argparse
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, product
from multiprocessing import get_context
from pathlib import Path

import torch

import trainer
from trainer.base.devices import CPU
from trainer.cache.compatibility import require_manifest
from trainer.cache.reader import CacheReader
from trainer.checkpoint.output import Output
from trainer.checkpoint.selection import trained_in
from trainer.evaluation.validation import ValidationOrder
from trainer.families import open_family
from trainer.model.networks import Networks
from trainer.objectives import create_objective
from trainer.parallel.mesh import Mesh
from trainer.training.batches import BatchLoader

SAMPLINGS = ("random", "importance")
_POINTS, _TRIALS = 5, 48
Curve = dict[int, float]


@torch.no_grad()
def fixed_losses(config: trainer.Config, step: int) -> dict[str, float]:
    family, reader = open_family(config), CacheReader(require_manifest(config))
    denoiser, trained = (
        family.components.load(family.denoiser),
        trained_in(Output.of(config).checkpoints.open(step), family, config),
    )
    denoiser.load_state_dict(dict(trained.full_state(family, family.denoiser)))
    networks = Networks(family, config, {}, lambda _: denoiser).eval()
    objective = create_objective(config, family)
    losses = {}
    for name, chosen in (("training", reader.repeats > 0), ("held out", reader.repeats == 0)):
        if samples := chosen.nonzero()[0][: _TRIALS // 8].tolist():
            levels = config.validation.model_copy(
                update={"levels": _TRIALS // len(samples) // (1 + (name != "training"))}
            )
            order = ValidationOrder(
                samples, reader.buckets, config.model_copy(update={"seed": 0, "validation": levels})
            )
            loader = BatchLoader(reader, order, config, objective, family.mask, family.conditions, CPU, torch.float32)
            batches = loader.stream(order.share(Mesh()))
            losses[name] = sum((objective.loss(networks, batch) * batch.weights).sum().item() for batch in batches)
    return losses


def curves_of(config: trainer.Config) -> dict[str, Curve]:
    torch.set_num_threads(1)
    trainer.train(config)
    points = {step: fixed_losses(config, step) for step in Output.of(config).checkpoints.steps()[1:]}
    return {name: {step: own[name] for step, own in points.items()} for name in points[max(points)]}


def step_reaching(loss: float, curve: Curve) -> float:
    """Interpolated, and beyond the curve's ends extrapolated."""
    spans = list(pairwise(curve.items()))
    (start, above), (end, below) = next((span for span in spans if span[1][1] <= loss), spans[-1])
    return start + (end - start) * (above - loss) / (above - below)


def main(name: str, folder: Path, overrides: list[str], seeds: range) -> None:
    steps = trainer.load_config(name, overrides).train.steps or 0
    shared = [
        f"checkpoint={{every: {steps // _POINTS}, keep: {_POINTS}}}",
        f"cache.path={folder}/cache",
        "sample.every=",
    ]
    shared += ["export.every=", "report.html=false", "validation={levels: 1, every: 1000000}", *overrides]
    runs = list(product(SAMPLINGS, seeds))
    own = [[f"timesteps.sampling={kind}", f"seed={seed}", f"output_dir={folder}/{kind}-{seed}"] for kind, seed in runs]
    configs = [trainer.load_config(name, shared + each) for each in own]
    trainer.preprocess(configs[0])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = dict(zip(runs, pool.map(curves_of, configs), strict=True))
    for (kind, seed), curves in results.items():
        print(
            kind, seed, json.dumps({part: {s: round(v, 5) for s, v in curve.items()} for part, curve in curves.items()})
        )
    for part in results[runs[0]]:
        targets = [results["random", seed][part][steps] for seed in seeds]
        ratios = [steps / step_reaching(targets[seed], results["importance", seed][part]) for seed in seeds]
        last = {k: round(statistics.median(results[k, seed][part][steps] for seed in seeds), 5) for k in SAMPLINGS}
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{part}: {statistics.median(ratios):.2f} times fewer steps ({each}); ends at {last}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.fewer_steps")
    parser.add_argument("config")
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    main(options.config, options.folder.resolve(), options.overrides, range(options.seeds))
