"""The contests."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

import trainer
from tools.benchmark import photos, plain_loop
from tools.benchmark.arena import RANK, TARGETS, Arena, Contestant, Run, Unfinished
from tools.benchmark.table import Results, print_table
from trainer.data.buckets import Buckets
from trainer.families import open_family
from trainer.families.base import DTYPES
from trainer.inspection.forecast import forecast

_COMPILED = "train.compile=true"
_BUCKETS = 20
_GPU_LEVERS = (
    "train.cuda_graphs=true",
    "train.fp8_products=true",
    "train.attention=cudnn",
    "train.attention=flash",
    "train.deterministic=true",
)
_SAVINGS = (
    ("train.gradient_checkpointing=false",),
    ("train.gradient_checkpointing=0.5",),
    ("train.gradient_checkpointing=true",),
    ("train.gradient_checkpointing=true", "train.quantise=int8"),
    ("train.gradient_checkpointing=true", "train.quantise=nf4"),
)


def train(arena: Arena, rounds: int) -> None:
    compiled, peers = arena.steadytune("SteadyTune, compiled", _COMPILED), arena.diffusers_scripts()
    arena.forget("compiler")
    _fill_cache(arena)
    cold = _alternate([compiled, *peers[1:]], 1, arena.run)
    full = [arena.steadytune("SteadyTune full", "method=full")] if peers else []
    _race(arena, [arena.plain_loop(), arena.steadytune("SteadyTune"), compiled, *peers, *full], rounds)
    for figures in cold.get(compiled.name, ()):
        print(f"Compiling from an empty cache took {figures['compiling']:.0f} s.")


def levers(arena: Arena, rounds: int) -> None:
    """What only a GPU has. Each compiles anew, so at a real size take them one by one, with `--only`."""
    _fill_cache(arena)
    others = [arena.steadytune(lever, _COMPILED, lever) for lever in _GPU_LEVERS]
    _race(arena, [arena.steadytune("Compiled", _COMPILED), *others], rounds)


def preprocess(arena: Arena, rounds: int) -> None:
    ours = arena.steadytune("SteadyTune", phase=("--phase", "preprocess"))._replace(timed_call="trainer.run.fill_cache")
    peers = [peer._replace(timed_call="datasets.Dataset.map") for peer in arena.diffusers_scripts()[1:]]

    def run(contestant: Contestant) -> Run:
        arena.forget("cache", "datasets")
        figures = yield from arena.run(contestant)
        return {"Images/s": len(list(arena.photos.glob("*.jpg"))) / figures["preprocessing"]}

    print_table(_alternate([*peers, ours], rounds, run), ratios=["Images/s"])
    print(f"Against a full decode, the lowest PSNR is {photos.lowest_psnr(arena.photos, arena.resolution):.1f} dB.")


def buckets(arena: Arena, rounds: int) -> None:
    """An epoch from an empty compiler cache, and then again."""
    step = max(arena.resolution // 32, 8)
    shapes = photos.write_shapes(
        arena.folder / "shapes", Buckets(arena.resolution, step, 4), _BUCKETS, arena.batch_size
    )
    arena = replace(
        arena, photos=shapes, overrides=(*arena.overrides, "data.max_aspect_ratio=4", f"data.bucket_step={step}")
    )
    arena.forget("compiler")
    names = {"graphs": "Graphs before step 1", "late_graphs": "Graphs after it", "cache_misses": "Not in the cache"}

    def run(contestant: Contestant) -> Run:
        figures = yield from replace(arena, takes_turns=False).run(contestant, steps=_BUCKETS)
        return {"Compiling, s": figures["compiling"]} | {label: figures[name] for name, label in names.items()}

    print_table(_alternate([arena.steadytune(name, _COMPILED) for name in ("First start", "Restart")], 1, run))
    print(f"In {len(forecast(trainer.load_config(arena.config_file, arena.overrides), 1).buckets)} buckets.")


def memory(arena: Arena, rounds: int) -> None:
    """`plan`'s estimate beside what a run takes."""
    _fill_cache(arena)
    savings = {" ".join(settings): settings for settings in _SAVINGS}

    def run(contestant: Contestant) -> Run:
        config = trainer.load_config(arena.config_file, [*arena.overrides, *savings[contestant.name]])
        estimate = forecast(config, ranks=1).memory.peak_bytes
        measured = (yield from arena.run(contestant, steps=-1, samples_memory=True))["tensor_bytes"]
        return {
            "Estimated, GB": estimate / 1e9,
            "Measured, GB": measured / 1e9,
            "Error, %": 100 * (estimate / measured - 1),
        }

    print_table(_alternate([arena.steadytune(name, *settings) for name, settings in savings.items()], 1, run))


def _fill_cache(arena: Arena) -> None:
    _alternate([arena.steadytune("Filling the cache", phase=("--phase", "preprocess"))], 1, arena.run)


def _race(arena: Arena, contestants: Sequence[Contestant], rounds: int) -> None:
    peak_rate, counted = _product_rate(arena), set()
    flops = _lora_flops_per_image(arena)

    def run(contestant: Contestant) -> Run:
        figures = yield from arena.run(contestant, steps=arena.steps, counts=contestant.name not in counted)
        counted.add(contestant.name)
        rate = arena.steps * arena.batch_size / figures["seconds"]
        shown = {
            "Images/s": rate,
            "Share of the product rate, %": None if "full" in contestant.name else 100 * rate * flops / peak_rate,
            "Waiting for data, %": 100 * figures["waiting"] / figures["seconds"] or None,
            "To the first step, s": figures["first_step"],
            "Of that, compiling, s": figures["compiling"] or None,
            "Peak memory, GB": figures["peak_bytes"] / 1e9,
            "Operator calls a step": figures.get("operators"),
            "Kernel launches a step": figures.get("launches") or None,
            "Host synchronisations a step": figures.get("synchronisations"),
            "Graph breaks": figures["graph_breaks"] if figures["graphs"] else None,
        }
        return {label: value for label, value in shown.items() if value is not None}

    racing = [contestants[0], *(other for other in contestants[1:] if arena.only in other.name)]
    print_table(_alternate(racing, rounds, run), ratios=["Images/s"])
    print(
        f"A LoRA step takes {flops / 1e9:,.1f} GFLOP an image. A large product runs at {peak_rate / 1e9:,.0f} GFLOP/s."
    )


def _alternate(contestants: Sequence[Contestant], rounds: int, run: Callable[[Contestant], Run]) -> Results:
    """In turn, so that a machine's changes of pace hit all alike."""
    results: Results = {contestant.name: [] for contestant in contestants}
    for number in range(rounds):
        waiting = deque((each.name, run(each)) for each in contestants if len(results[each.name]) == number)
        while waiting:
            name, running = waiting.popleft()
            try:
                next(running)
                waiting.append((name, running))
            except StopIteration as end:
                results[name].append(end.value)
            except Unfinished as reason:
                print(f"{name} did not finish round {number + 1}: {reason}", flush=True)
    return results


def _lora_flops_per_image(arena: Arena) -> int:
    family = open_family(trainer.load_config(arena.config_file).model)
    with torch.device("meta"):
        denoiser = plain_loop.with_lora(family.on_meta_device(family.denoiser), RANK, TARGETS)
    with FlopCounterMode(display=False) as counter:
        plain_loop.loss_of(denoiser, arena.resolution // 8, batch_size=1)().backward()
    return counter.get_total_flops()


def _product_rate(arena: Arena) -> float:
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    factor = torch.randn(side, side, device=device, dtype=DTYPES[arena.precision])
    multiply, fastest = partial(torch.mm, factor, factor), float("inf")
    for _ in range(10):
        began = time.perf_counter()
        multiply()[0, 0].item()
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * side**3 / fastest


PARTS = {part.__name__: part for part in (train, preprocess, buckets, memory, levers)}
