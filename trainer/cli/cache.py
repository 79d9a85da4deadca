"""The `cache info`, `cache verify` and `cache prune` commands."""

from typing import Annotated

import typer

import trainer
from trainer.base.text import count, size
from trainer.cli.invocation import ConfigOption, JsonOption, SetOption, command, print_json, say

app = typer.Typer(no_args_is_help=True, help="Inspect, verify and prune the cache.")


@app.command()
def info(config_file: ConfigOption, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """List the cache's data sets, and the runs that use each."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        from trainer.cache.maintenance import describe_cache

        cache = describe_cache(config)
    say(f"{cache.path}: {size(cache.bytes)} in {count(cache.shards, 'shard')}, {size(cache.unused_bytes)} unused")
    for data in cache.data_sets:
        names = ", ".join(data.names) or "(earlier data)"
        say(
            f"{names}: {count(data.samples, 'sample')} for {data.family} at {data.resolution} px, "
            f"{data.skipped:,} skipped, {size(data.bytes)}, manifest {data.manifest}"
        )
        for run in data.runs:
            say(f"  used by {run}")
    if as_json:
        print_json(cache)


@app.command()
def verify(config_file: ConfigOption, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Check every entry of this config's data set against its checksum."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        from trainer.cache.maintenance import verify_cache

        result = verify_cache(config)
    if result.damaged:
        for damage in result.damaged:
            say(f"{damage.file}: {damage.problem}")
        say(f"Damaged: {len(result.damaged):,} of {count(result.shards, 'shard')}. --phase preprocess repairs that.")
    else:
        say(f"Intact: {size(result.bytes)} in {count(result.shards, 'shard')}")
    if as_json:
        print_json(result)
    raise typer.Exit(1 if result.damaged else 0)


@app.command()
def prune(
    config_file: ConfigOption,
    overrides: SetOption = None,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="NAME|OUTPUT_DIR", help="A data set or run to forget. Repeatable.")
    ] = None,
    min_age: Annotated[
        float, typer.Option(min=0, metavar="HOURS", help="Keep shards younger than this that are in no manifest yet.")
    ] = 24,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would be removed.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove the shards and manifests that no data set and no run uses."""
    with command(as_json=as_json):
        config = trainer.load_config(config_file, overrides or ())
        from trainer.cache.maintenance import prune_cache

        result = prune_cache(config, forget=forget or (), min_age_hours=min_age, dry_run=dry_run)
    removed = f"{count(result.manifests, 'manifest')} and {count(result.shards, 'shard')}, {size(result.bytes)}"
    say(f"Would remove {removed}" if dry_run else f"Removed {removed}")
    if result.kept_recent_shards:
        say(f"Kept {count(result.kept_recent_shards, 'recent shard')} that a running preprocess may need (--min-age).")
    if as_json:
        print_json(result)
