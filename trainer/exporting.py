"""Which weights are exported, and where to: at the end of a run, and by `steadytune export`."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from trainer import demo
from trainer.base import activity
from trainer.checkpoint.folder import warn_of_damage
from trainer.checkpoint.format import DamagedCheckpoint
from trainer.checkpoint.output import Output
from trainer.checkpoint.overrides import READ_BY_EXPORT, READ_FOR_BARE_WEIGHTS, check_overrides
from trainer.checkpoint.retention import best_of, saved_scores
from trainer.checkpoint.selection import load_selection, select_checkpoint, trained_in
from trainer.checkpoint.snapshots import exported_step
from trainer.config import Config
from trainer.export import EXPORT_NAMES, Draft, draft_export
from trainer.export.card import CARD, card_step, is_unedited, model_card
from trainer.export.hub import push
from trainer.families import Family
from trainer.storage import Location
from trainer.storage.placing import has_room_for, move_beside, move_over, set_aside, write_beside
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)

_CARD_NAME = re.compile(r"README(-v\d+)?\.md")


class _Export(NamedTuple):
    """One step of a run, exported."""

    step: int
    places: list[Location]
    """The files and folders of its weights."""
    files: dict[str, Location]
    """Every file of it, with the card, by the path that it should have on the hub."""


def export_checkpoint(
    config: Config,
    named: str | None,
    formats: Collection[str],
    out: str | None,
    strength: float,
    overrides: Sequence[str] = (),
) -> list[str]:
    """Export the weights that `named` selects. `overrides` are the `--set` flags that `config` was loaded with."""
    selection = select_checkpoint(config, named)
    read = READ_BY_EXPORT if selection.describes_itself else READ_BY_EXPORT + READ_FOR_BARE_WEIGHTS
    check_overrides("export", config, overrides, read, selection.marker)
    config, family = selection.open_model(config)
    name = selection.folder_name(strength)
    folder = config.locate(out) if out else Output.of(config).export / name
    trained = load_selection(config, family, selection).at_strength(strength, family)
    with draft_export(config, family, trained, folder, formats) as draft:
        places = move_beside(draft.folder, folder, draft.names)
    if places[0].address != (folder / draft.names[0]).address:
        log.info("Something else in %s has this export's name, and is left as it is.", folder)
    return _announce(list(map(str, places)))


def export_run(plan: RunPlan, family: Family, output: Output, device: torch.device) -> list[str]:
    """Export a run's last step, and its best if that is another. The better one is uploaded, if the config asks."""
    config = plan.config
    best_step = _best_step(output, plan.steps)
    best = last = _export_last(plan, family, output, best_step)
    exports = _announce(list(map(str, last.places)))
    if best_step == 0:
        log.warning("The validation loss was lowest before training. Try a lower optimizer.lr, or more images.")
    elif best_step != plan.steps:
        log.info("Step %d had a lower validation loss than the last step, so it is exported too.", best_step)
        best = _export_best(plan, family, output, best_step)
        exports += _announce(list(map(str, best.places)))
    if config.demo:
        exports += _announce([demo.generate_samples(config, device)])
    if config.report.html:
        log.info("The report is %s", output.root / "report.html")
    if config.export.push_to and best_step == 0:
        log.warning("Nothing is uploaded to %s, since no step did better than the base model.", config.export.push_to)
    elif config.export.push_to:
        push(config.export.push_to, best.files, best.step)
    return exports


def _best_step(output: Output, last_step: int) -> int:
    """The intact checkpoint with the lowest validation loss, or 0 for the base model. Without validation, the last."""
    scores = saved_scores(output)
    while (best := best_of(scores)) and best["step"] not in (0, last_step):
        try:
            with activity.phase("checking the checkpoint"):
                output.checkpoints.open(best["step"]).verify()
            break
        except DamagedCheckpoint as error:
            warn_of_damage(error)
            scores.remove(best)
    return int(best["step"]) if best else last_step


def _export_last(plan: RunPlan, family: Family, output: Output, best_step: int) -> _Export:
    """Write the last step into `export/`. An earlier export makes way only once the new one is complete."""
    trained = trained_in(output.checkpoints.open(plan.steps), family, plan.config)
    card = model_card(plan.config, family, trained, _trained_samples(plan), best_step)
    with draft_export(plan.config, family, trained, output.export) as draft:
        contents = _contents(draft)
        _move_earlier_weights(output, draft, plan.steps)
        _move_earlier_cards(output, card, plan.steps)
        places = [move_over(draft.folder, output.export, name) for name in draft.names]
    card_file = output.export / write_beside(output.export, CARD, card)
    return _Export(plan.steps, places, _files(contents, places) | {CARD: card_file})


def _export_best(plan: RunPlan, family: Family, output: Output, step: int) -> _Export:
    folder = output.snapshot(step)
    trained = trained_in(output.checkpoints.open(step), family, plan.config)
    card = model_card(plan.config, family, trained, _trained_samples(plan), step)
    with draft_export(plan.config, family, trained, folder) as draft:
        contents = _contents(draft)
        places = move_beside(draft.folder, folder, draft.names)
    card_file = folder / write_beside(folder, CARD, card)
    return _Export(step, places, _files(contents, places) | {CARD: card_file})


def _move_earlier_weights(output: Output, draft: Draft, step: int) -> None:
    """Move the weights in `export/` that are of another step, or in the draft's way, to the folder of their step."""
    for name in EXPORT_NAMES:
        earlier = output.export / name
        if not (earlier_step := exported_step(earlier)):
            continue
        if earlier_step != step or (name in draft.names and not has_room_for(draft.folder / name, earlier)):
            set_aside(earlier, output.snapshot(earlier_step), name)


def _move_earlier_cards(output: Output, card: bytes, step: int) -> None:
    """A card follows its weights. One of this step that the user has edited stays, as does a README of their own."""
    for name in [file.path for file in output.export.files() if _CARD_NAME.fullmatch(file.path)]:
        earlier = (output.export / name).read()
        if earlier == card or not (earlier_step := card_step(earlier)):
            continue
        if earlier_step != step or is_unedited(earlier, card):
            set_aside(output.export / name, output.snapshot(earlier_step), CARD)


def _trained_samples(plan: RunPlan) -> int:
    return plan.provenance.samples - len(plan.held_out)


def _contents(draft: Draft) -> dict[str, list[str]]:
    """The paths of the files in each of the draft's folders. For a name that is a file, the list is empty."""
    return {name: [file.path for file in (draft.folder / name).files()] for name in draft.names}


def _files(contents: dict[str, list[str]], places: list[Location]) -> dict[str, Location]:
    """Where the draft's files are now. Their folders may also hold files of the user's, which are left out."""
    files: dict[str, Location] = {}
    for (name, paths), place in zip(contents.items(), places, strict=True):
        files |= {f"{name}/{path}": place / path for path in paths} or {name: place}
    return files


def _announce(exports: list[str]) -> list[str]:
    for path in exports:
        log.info("Wrote %s", path)
    return exports
