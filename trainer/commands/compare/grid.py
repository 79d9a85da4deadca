"""Generating the grid's pictures, on every rank that sees the runs."""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby, product

from trainer.base import activity
from trainer.checkpoint.selection import load_selection, select_checkpoint
from trainer.cluster.control_plane import ControlPlane
from trainer.commands.compare.runs import Row
from trainer.config import Config
from trainer.families import Family
from trainer.model.trained import Trained
from trainer.sampling.generator import ImageGenerator, NotFinite
from trainer.sampling.jobs import Job

log = logging.getLogger(__name__)

Cell = tuple[Row, Job]


def share_cells(rows: Sequence[Row], jobs: Sequence[Job], workers: Sequence[int], ranks: int) -> list[list[Cell]]:
    """Each rank's cells. They are neighbours, so that it reads few snapshots."""
    cells, shares = list(product(rows, jobs)), [list[Cell]() for _ in range(ranks)]
    for number, cell in enumerate(cells):
        shares[workers[number * len(workers) // len(cells)]].append(cell)
    return shares


def generate_grid(
    control: ControlPlane, config: Config, family: Family, runs: Sequence[Config], shares: list[list[Cell]]
) -> Iterator[tuple[Cell, bytes]]:
    """The pictures, on rank 0. The ranks need no process group, since each has the whole model."""
    own = _generate(ImageGenerator(config, family, control.device), family, runs, shares[control.rank])
    with activity.phase("sampling", sum(map(len, shares))) as phase:
        for turn in range(max(map(len, shares))):
            for share, picture in zip(shares, control.gather(next(own, b"")), strict=False):
                if picture:
                    yield share[turn], picture
            phase.advance(sum(turn < len(share) for share in shares))
    control.barrier()


def _generate(generator: ImageGenerator, family: Family, runs: Sequence[Config], cells: list[Cell]) -> Iterator[bytes]:
    def load(row: Row) -> Trained:
        if row.run is None:
            return Trained(strength=0)
        selection = select_checkpoint(runs[row.run], str(row.step))
        return load_selection(runs[row.run], family, selection).at_strength(row.strength, family)

    by_row = {row: [job for _, job in own] for row, own in groupby(cells, key=lambda cell: cell[0])}
    if not by_row:
        return
    generator.encode(job for _, job in cells)
    texts = dict.fromkeys(by_row, generator.texts)
    for row in (row for row in by_row if row.run is not None and runs[row.run].lora.text_encoder):
        generator.texts = texts[row] = {}
        generator.encode(by_row[row], load(row))
    generator.load(Trained())
    for row, jobs in by_row.items():
        generator.apply(load(row))
        generator.texts = texts[row]
        for job in jobs:
            try:
                yield generator.generate(job)
            except NotFinite as error:
                log.warning("Step %d at strength %g: %s", row.step, row.strength, error)
                yield b""
