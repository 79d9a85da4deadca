"""Reading the markers of checkpoint format 1, which recorded less of their run.

What they leave out followed from rules and defaults that have changed since. Those are written down here.
"""

from typing import Any

from trainer.base.digests import digest_values


def upgrade_marker(content: dict[str, Any]) -> dict[str, Any]:
    """A marker of format 1, in the terms of format 2."""
    provenance = dict(content["provenance"])
    config = provenance["config"]
    provenance["config"] = config | {"timesteps": {"sampling": "random"} | config["timesteps"]}
    provenance["validation"] = {"with_near_copies": provenance.pop("holds_near_copies", False)}
    provenance["shares"] = [source.get("share") for source in config["data"]["sources"]] or None
    provenance.pop("keeps_length", None)
    return content | {"format": 2, "provenance": provenance}


def validation_test(config: dict[str, Any], dataset: str, held_out: list[int]) -> str:
    """The `test` that such a run wrote beside its validation losses."""
    loss = dict(config["loss"])
    plugin = {key: value for key in ("plugin", "options") if (value := loss.pop(key, None))}
    first_keys = {
        "seed": config["seed"],
        "loss": loss,
        "timesteps": {key: value for key, value in config["timesteps"].items() if key != "sampling"},
        "validation": {"levels": config["validation"]["levels"]},
    }
    later_keys = [plugin] if plugin else []
    if config["validation"].get("averaged"):
        later_keys.append({"averaged": True})
    return digest_values(dataset, held_out, first_keys, *later_keys)


def timestep_shift(config: dict[str, Any], scheduler_config: dict[str, Any]) -> float | None:
    """The `timesteps.shift` that such a run trained with. Wan 2.2's experts always took their scheduler's."""
    took_the_schedulers = config["model"].get("expert") and not config["timesteps"]["shift"]
    return scheduler_config.get("flow_shift") if took_the_schedulers else config["timesteps"]["shift"]
