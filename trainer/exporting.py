"""Which weights are exported, and where to: at the end of a run, and by `steadytune export`."""

import logging
from collections.abc import Collection
from pathlib import PurePath

import torch

from trainer import demo
from trainer.checkpoint.output import Output
from trainer.checkpoint.scores import best_of, saved_scores
from trainer.checkpoint.selection import load_selection, select_checkpoint, trained_in
from trainer.config import Config
from trainer.export import export
from trainer.export.card import write_card
from trainer.export.hub import push
from trainer.export.metadata import renamed
from trainer.families import Family
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)


def export_checkpoint(
    config: Config, named: str | None, formats: Collection[str], out: str | None, strength: float
) -> list[str]:
    selection = select_checkpoint(config, named)
    (config, family), name = selection.open_model(config), selection.folder_name(strength)
    trained = load_selection(config, family, selection).at_strength(strength, family)
    folder = config.locate(out) if out else Output.of(config).export / name
    return _announce(export(config, family, renamed(trained, config, is_own=selection.is_own), folder, formats))


def export_run(plan: RunPlan, family: Family, output: Output, device: torch.device) -> list[str]:
    config = plan.config
    folder = output.export
    trained = trained_in(output.checkpoints.open(plan.steps), family, config)
    exports = export(config, family, trained, folder)
    card = write_card(config, family, trained, plan.provenance.samples - len(plan.held_out), folder)
    names = [PurePath(path).name for path in (*exports, str(card))]
    if config.demo:
        exports.append(demo.generate_samples(config, device))
    _announce(exports)
    if (best := best_of(saved_scores(output))) and not best["step"]:
        log.warning("The validation loss was lowest before training. Try a lower optimizer.lr, or more images.")
    elif best and best["step"] != plan.steps:
        log.info("Step %d was better in validation. `steadytune export --checkpoint best` writes it.", best["step"])
    if config.report.html:
        log.info("The report is %s", output.root / "report.html")
    if config.export.push_to:
        push(config.export.push_to, folder, names, plan.steps)
    return exports


def _announce(exports: list[str]) -> list[str]:
    for path in exports:
        log.info("Wrote %s", path)
    return exports
