"""The `init`, `configs`, `plan` and `preview` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import trainer
from trainer.base.text import count, name_some, size
from trainer.cli.invocation import ConfigOption, JsonOption, SetOption, command, print_json, say
from trainer.config.loading import shipped_configs

if TYPE_CHECKING:
    from trainer.commands.inspection.forecast import Forecast

app = typer.Typer()

_LARGE_BYTES = 50e9
_GPU_GB = 2**30


@app.command()
def init(
    model: Annotated[str, typer.Option(help="The model: a hub id, a diffusers folder or a .safetensors file.")],
    data: Annotated[str, typer.Option(help="The images: a folder, tar or Parquet files, a hub id or a URL.")],
    caption: Annotated[str | None, typer.Option(help="The caption of images that have none.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config file to write.")] = Path("steadytune.yaml"),
    as_json: JsonOption = False,
) -> None:
    """Write a commented config for a model and its data."""
    with command(as_json=as_json):
        from trainer.commands.inspection.starter import write_starter

        write_starter(model, data, caption, out)
    say(f"Wrote {out}. `steadytune plan` shows its steps and memory, and `steadytune run` trains it.")
    if as_json:
        print_json({"config": str(out)})


@app.command()
def configs() -> None:
    """Print the folder of the shipped configs, accelerate files and job scripts."""
    print(shipped_configs())


@app.command()
def plan(
    config_file: ConfigOption,
    overrides: SetOption = None,
    ranks: Annotated[int, typer.Option(min=1, help="How many GPUs to plan for.")] = 1,
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, max=10_000, metavar="GB", help="Suggest settings for GPUs of this size.")
    ] = None,
    as_json: JsonOption = False,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="How many nodes those GPUs are in. Default: one for every 8.")
    ] = None,
) -> None:
    """Show buckets, steps, cache size and memory, without training."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        if config.data.sources:
            _check_sources_exist(config)
        from trainer.commands.inspection.forecast import forecast

        result = forecast(config, ranks, gpu_memory and gpu_memory * _GPU_GB, nodes)
    _say_forecast(result)
    if gpu_memory:
        _say_advice(result, f"{ranks} x {gpu_memory:g} GB", gpu_memory * _GPU_GB)
    if as_json:
        print_json(result)


@app.command()
def preview(
    config_file: ConfigOption,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for index.html, samples.jsonl and each sample's PNG or MP4.")
    ],
    overrides: SetOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Write only this many, evenly spaced.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write each image and caption exactly as the encoders get it, and a page that shows them."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        _check_sources_exist(config)
        from trainer.commands.inspection.preview import write_preview

        result = write_preview(config, out, limit)
    say(f"Wrote {count(result.samples, 'sample')} to {result.index}. Open {result.page} to look at them.")
    if as_json:
        print_json(result)


def _check_sources_exist(config: trainer.Config) -> None:
    from trainer.data.sources import check_sources_exist

    check_sources_exist(config)


def _say_forecast(run: "Forecast") -> None:
    memory = run.memory
    state = memory.gradient_bytes + memory.optimizer_bytes
    has_clips = any(bucket.frames > 1 for bucket in run.buckets)
    noun = "clip" if has_clips else "image"
    outside_steps = {
        f"for the VAE, while encoding one {noun}": run.vae_bytes,
        "for the text encoders, while encoding captions": run.text_encoder_bytes,
        "while generating samples": memory.sampling_bytes,
    }
    say(
        f"Data     {count(run.samples, noun)}, {run.samples_per_epoch:,} with repeats; "
        f"{run.held_out:,} held out; {len(run.skipped):,} skipped",
        *[f"Held out {name_some(run.held_out_images, 3)}"] * bool(run.held_out_images),
        f"Buckets  height x width {noun + 's':>8}"
        + "   frames" * has_clips
        + "   references" * any(bucket.references for bucket in run.buckets),
        *(
            f"         {b.height:>6} x {b.width:<5} {b.samples:>8,}"
            + f" {b.frames:>8}" * has_clips
            + "".join(f"   {h} x {w}" for h, w in b.references)
            for b in run.buckets
        ),
        f"Steps    {run.steps:,} of up to {count(run.global_batch_size, noun)}: {run.epochs:,.1f} epochs",
        f"Cache    {size(run.latent_bytes + run.text_bytes)}: latents {size(run.latent_bytes)}, "
        f"captions {size(run.text_bytes)}",
        *["         cache.captions=false would encode them in each step instead"] * (run.text_bytes > _LARGE_BYTES),
        f"Memory   about {size(memory.peak_bytes)} of tensors a GPU in a step, for {run.family} in {memory.precision}",
        *[f"         sharded over {run.mesh['shard']} GPUs"] * (run.mesh["shard"] > 1),
        *[f"         each {noun} split over {run.mesh['context']} GPUs"] * (run.mesh["context"] > 1),
        f"         weights {size(memory.weight_bytes)}; {memory.trained_weights:,} are trained",
        f"         gradients and optimizer {size(state)}",
        f"         activations {size(memory.activation_bytes)}, "
        f"with gradient checkpointing in {memory.checkpointing:.0%} of the blocks",
        *(f"         {size(needed)} {when}" for when, needed in outside_steps.items() if needed),
    )
    if memory.host_bytes:
        say(f"Host     {size(memory.host_bytes)} of memory a rank, for the frozen layers that wait there")


def _say_advice(run: "Forecast", cards: str, card_bytes: float) -> None:
    from trainer.memory.advice import memory_budget
    from trainer.memory.fitting import SMALLER_ENCODING, SMALLER_SAMPLES

    if run.advice:
        say(f"Advice   for {cards}, in about {size(run.advice.peak_bytes)} each:")
        say(*(f"         {flag}" for flag in run.advice.flags))
    elif degree := run.ranks_needed:
        say(
            f"Advice   one sample does not fit {cards}. It does when {degree} such GPUs share it:",
            f"         --set distributed.context_parallel={degree}; `plan --ranks {degree}` gives the other settings",
        )
    else:
        say(f"Advice   nothing fits {cards}. Lower data.resolution or lora.rank, or cache the captions.")
    notes = {
        f"The VAE needs {SMALLER_ENCODING}.": run.vae_bytes,
        "The text encoders will be offloaded, which is slower and changes nothing else.": run.text_encoder_bytes,
        f"For samples, use {SMALLER_SAMPLES}.": 0 if run.advice else run.memory.sampling_bytes,
    }
    for note, needed in notes.items():
        if needed > memory_budget(card_bytes):
            say(f"         {note}")
